"""A compiler's side of the machine's lock; farm/toolchain/native/agent/turn.c is a timing's side."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator

from farm.core.folders import MACHINE_LOCK

POLL_SECONDS = 0.02


@contextlib.contextmanager
def compiling(pause: Callable[[float], None]) -> Iterator[None]:
    """Wait until nothing is timed on this machine. `pause` sleeps, or raises to give up."""
    with contextlib.ExitStack() as held:
        lock = _open(MACHINE_LOCK, held)
        with contextlib.ExitStack() as passing:
            _take(_open(f"{MACHINE_LOCK}.gate", passing), fcntl.LOCK_EX, pause)
            _take(lock, fcntl.LOCK_SH, pause)
        yield


def _take(file: int, how: int, pause: Callable[[float], None]) -> None:
    while True:
        try:
            return fcntl.flock(file, how | fcntl.LOCK_NB)
        except BlockingIOError:
            pause(POLL_SECONDS)


def _open(path: str, stack: contextlib.ExitStack) -> int:
    with contextlib.suppress(FileExistsError):
        created = os.open(path, os.O_CREAT | os.O_EXCL, 0o666)
        os.fchmod(created, 0o666)
        os.close(created)
    file = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    stack.callback(os.close, file)
    return file
