"""File locks. Each ends with its process, however that ends."""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

MACHINE_LOCK = "/tmp/tvm-farm.lock"
"""On devices and the controller alike. A fixed path, so that it holds across logins and farms."""
POLL_SECONDS = 0.02
LOOK_SECONDS = 0.1
"""Whoever only looks at a lock holds it for a moment too, so taking it is tried for this long."""

Pause = Callable[[float], None]
"""Sleeps for that long between two attempts, or raises to give up."""


class LockHeld(Exception):
    """Someone else has it."""


def give_up_after(seconds: float) -> Pause:
    deadline = time.monotonic() + seconds

    def pause(length: float) -> None:
        if time.monotonic() >= deadline:
            raise LockHeld
        time.sleep(length)

    return pause


@contextlib.contextmanager
def locked(
    path: Path, pause: Pause = time.sleep, *, shared: bool = False, remove: bool = False, mode: int = 0o600
) -> Iterator[None]:
    """Of a folder, or of a file that is created if need be. With `remove` the file goes with the lock."""
    with contextlib.ExitStack() as held:
        while True:
            descriptor = _open(path, mode)
            held.callback(os.close, descriptor)
            while not _try(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX):
                pause(POLL_SECONDS)
            # Its last holder may have removed it meanwhile, and others would lock a new file of that name.
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), path.stat()):
                    break
            held.close()
        if remove:
            held.callback(path.unlink, missing_ok=True)
        yield


def is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return not _try(file.fileno(), fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def compiling(pause: Pause) -> Iterator[None]:
    """Waits until nothing is timed on this machine. farm/toolchain/native/agent/turn.c is a timing's side."""
    with contextlib.ExitStack() as held:
        with locked(Path(f"{MACHINE_LOCK}.gate"), pause, mode=0o666):
            held.enter_context(locked(Path(MACHINE_LOCK), pause, shared=True, mode=0o666))
        yield


def _try(descriptor: int, how: int) -> bool:
    try:
        fcntl.flock(descriptor, how | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _open(path: Path, mode: int) -> int:
    """In /tmp, Linux refuses O_CREAT on another user's file, so that is only for a file that is missing."""
    while True:
        with contextlib.suppress(FileNotFoundError):
            return os.open(path, (os.O_RDONLY if path.is_dir() else os.O_RDWR) | os.O_NOFOLLOW)
        with contextlib.suppress(FileExistsError):
            created = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
            os.fchmod(created, mode)
            return created
