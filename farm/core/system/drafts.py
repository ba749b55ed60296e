"""Writing a file so that every reader finds it whole: as it was before, or as it is after."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def draft_in(folder: Path) -> Iterator[Path]:
    """Yield a free hidden name. What still has it when the block ends is removed."""
    draft = folder / f".farm-{secrets.token_hex(6)}"
    try:
        yield draft
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write_whole(file: Path, content: bytes) -> None:
    """Replace or create the file, and its folder if need be. An existing file keeps its mode."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with draft_in(file.parent) as draft, draft.open("wb") as stream:
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(file, draft)
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())
        draft.replace(file)
