"""Keeping files and folders within a limit. Whoever uses one marks it with `os.utime`."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable
from pathlib import Path

RECENT_SECONDS = 3600
"""What was used this recently may be waiting for a device, so it goes only at twice the limit."""


def size_of(paths: Iterable[Path]) -> int:
    files = (file for path in paths for file in (path, *path.rglob("*")))
    return sum(file.lstat().st_size for file in files if file.is_file())


def evict(paths: Iterable[Path], limit_bytes: float, remove: Callable[[Path], bool]) -> None:
    """Remove the least recently used until the rest fit. `remove` returns False for one that must stay."""
    entries = []
    for path in paths:
        with contextlib.suppress(OSError):  # Another process has removed it.
            entries.append((path.stat().st_mtime, size_of([path]), path))
    total = sum(size for _, size, _ in entries)
    for used_at, size, path in sorted(entries):
        if total <= limit_bytes * (2 if time.time() - used_at < RECENT_SECONDS else 1):
            return
        total -= size if remove(path) else 0
