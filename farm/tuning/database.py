"""A target's MetaSchedule database, held by one search at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from tvm.s_tir import meta_schedule as ms

from farm.core.errors import FarmError
from farm.core.runs.stages import sentence
from farm.core.system import locks


@contextlib.contextmanager
def opened(folder: Path) -> Iterator[ms.Database]:
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as held:
        try:
            # A record names its kernel by a line number, so two writers would mix their records up.
            held.enter_context(locks.locked(folder / "lock", locks.give_up_after(0)))
        except locks.LockHeld:
            raise FarmError(f"another `farm tune` is using {folder}; wait for it to end") from None
        for file in folder.glob("database_*.json"):
            _drop_torn_line(file)
        try:
            database = ms.database.JSONDatabase(work_dir=str(folder))
        except Exception as error:  # TVM raises several unrelated types.
            raise FarmError(
                f"the records in {folder} are damaged ({sentence(error)[:200]}); remove it to start afresh"
            ) from None
        yield database


def _drop_torn_line(file: Path) -> None:
    """A full disk or a killed process can leave one, and TVM would then refuse the whole file."""
    with file.open("r+b") as stream:
        content = stream.read()
        if not content.endswith(b"\n"):
            stream.truncate(content.rfind(b"\n") + 1)
