"""Operators' wishes as files in FARM_HOME, so that they reach any farm there and outlast a restart."""

from __future__ import annotations

import contextlib
import hashlib
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from farm.core.errors import FarmError, InputError
from farm.core.system import folders, locks
from farm.core.system.drafts import write_whole

CANCEL_SECONDS = 30.0


def drained() -> frozenset[str]:
    return frozenset(drain_reasons())


def drain_reasons() -> dict[str, str]:
    """Return why each drained device is drained. Its file holds its name, a NUL and the reason."""
    reasons = {}
    for path in (folders.home() / "drained").glob("[!.]*"):
        with contextlib.suppress(FileNotFoundError):
            name, _, reason = path.read_text(encoding="utf-8").partition("\0")
            reasons[name] = reason or "by `farm drain`"
    return reasons


def drain(names: str | Iterable[str], reason: str | None = None) -> None:
    """Within a second, any farm of this FARM_HOME gives these devices no new lease."""
    for name in _each(names):
        if reason or not _drain_file(name).exists():
            write_whole(_drain_file(name), f"{name}\0{reason or ''}".encode(errors="replace"))


def undrain(names: str | Iterable[str]) -> None:
    for name in _each(names):
        _drain_file(name).unlink(missing_ok=True)


@contextlib.contextmanager
def running(run_id: str, afresh: bool) -> Iterator[None]:
    """Held by the one Coordinator that carries a run out. The lock ends with its process.

    Unless it starts `afresh`, a wish to cancel that an earlier Coordinator never saw still holds.
    """
    path = _run_file(run_id, "lock")
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(locks.locked(path, locks.give_up_after(locks.LOOK_SECONDS), remove=True))
        except locks.LockHeld:
            raise InputError(f"run {run_id} is still running; `farm cancel {run_id}` stops it") from None
        if afresh:
            _run_file(run_id, "cancel").unlink(missing_ok=True)
        held.callback(_run_file(run_id, "cancel").unlink, missing_ok=True)
        yield


def is_running(run_id: str) -> bool:
    return locks.is_locked(_run_file(run_id, "lock"))


def running_runs() -> list[str]:
    return [path.stem for path in (folders.home() / "running").glob("*.lock") if locks.is_locked(path)]


def cancel_wanted(run_id: str) -> bool:
    return _run_file(run_id, "cancel").exists()


def cancel(run_id: str) -> bool:
    """Returns once it has stopped; False if it was not running."""
    if not is_running(run_id):
        return False
    _run_file(run_id, "cancel").touch()
    deadline = time.monotonic() + CANCEL_SECONDS
    while is_running(run_id):
        if time.monotonic() > deadline:
            raise FarmError(f"run {run_id} has not stopped within {CANCEL_SECONDS:g} s; is its farm frozen?")
        time.sleep(0.05)
    return True


def _each(names: str | Iterable[str]) -> Iterable[str]:
    return [names] if isinstance(names, str) else names


def _drain_file(name: str) -> Path:
    return folders.home() / "drained" / hashlib.sha256(name.encode()).hexdigest()[:16]


def _run_file(run_id: str, kind: str) -> Path:
    return folders.home() / "running" / f"{run_id}.{kind}"
