"""Lets a parent see each path that its child is about to use, through Linux's seccomp notifications.

It works below Python, so it also sees what libraries in C open, and the programs that the child starts.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path


class Use(Enum):
    LOOK = auto()
    READ = auto()
    MAKE = auto()
    """Creates what is missing, and depends on what is there."""
    OVERWRITE = auto()


@dataclass(frozen=True)
class _Call:
    x86_64: int
    aarch64: int | None
    use: Use | None
    """None where the flags that follow the path say."""
    relative: bool
    """Whether a folder's descriptor comes before the path."""


_CALLS = {
    "open": _Call(2, None, None, False),
    "stat": _Call(4, None, Use.LOOK, False),
    "lstat": _Call(6, None, Use.LOOK, False),
    "access": _Call(21, None, Use.LOOK, False),
    "execve": _Call(59, 221, Use.READ, False),
    "chdir": _Call(80, 49, Use.LOOK, False),
    "rename": _Call(82, None, Use.READ, False),
    "mkdir": _Call(83, None, Use.MAKE, False),
    "link": _Call(86, None, Use.READ, False),
    "unlink": _Call(87, None, Use.LOOK, False),
    "readlink": _Call(89, None, Use.LOOK, False),
    "openat": _Call(257, 56, None, True),
    "mkdirat": _Call(258, 34, Use.MAKE, True),
    "newfstatat": _Call(262, 79, Use.LOOK, True),
    "unlinkat": _Call(263, 35, Use.LOOK, True),
    "renameat": _Call(264, 38, Use.READ, True),
    "linkat": _Call(265, 37, Use.READ, True),
    "readlinkat": _Call(267, 78, Use.LOOK, True),
    "faccessat": _Call(269, 48, Use.LOOK, True),
    "renameat2": _Call(316, 276, Use.READ, True),
    "execveat": _Call(322, 281, Use.READ, True),
    "statx": _Call(332, 291, Use.LOOK, True),
    "openat2": _Call(437, 437, Use.READ, True),
    "faccessat2": _Call(439, 439, Use.LOOK, True),
}
_MACHINE = os.uname().machine
_BY_NUMBER = {number: call for call in _CALLS.values() if (number := getattr(call, _MACHINE, None))}
_SECCOMP = {"x86_64": 317, "aarch64": 277}

# From linux/seccomp.h, linux/filter.h, linux/prctl.h and linux/fcntl.h.
_SET_MODE_FILTER, _NEW_LISTENER, _SET_NO_NEW_PRIVS, _AT_FDCWD = 1, 8, 38, -100
_LOAD_WORD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _NOTIFY, _CONTINUE = 0x7FFF0000, 0x7FC00000, 1
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_INSTRUCTION, _NOTIFICATION, _RESPONSE = map(struct.Struct, ("HBBI", "QIIiIQ6Q", "QqiI"))
_PATH_MAX = 4096


def listen() -> int:
    """Make each later use of a path by this process wait for whoever holds the returned descriptor."""
    if _MACHINE not in _SECCOMP or tuple(map(int, os.uname().release.split(".")[:2])) < (5, 5):
        raise OSError("it needs Linux 5.5 or later, on x86-64 or aarch64")
    program = [
        (_LOAD_WORD, 0, 0, 0),
        *((_JUMP_IF_EQUAL, len(_BY_NUMBER) - place, 0, number) for place, number in enumerate(_BY_NUMBER)),
        (_RETURN, 0, 0, _ALLOW),
        (_RETURN, 0, 0, _NOTIFY),
    ]
    code = ctypes.create_string_buffer(b"".join(_INSTRUCTION.pack(*each) for each in program))
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(*map(ctypes.c_long, (_SET_NO_NEW_PRIVS, 1, 0, 0, 0)))
    arguments = map(ctypes.c_long, (_SECCOMP[_MACHINE], _SET_MODE_FILTER, _NEW_LISTENER))
    listener: int = libc.syscall(*arguments, struct.pack("HP", len(program), ctypes.addressof(code)))
    if listener < 0:
        raise OSError(f"seccomp: {os.strerror(ctypes.get_errno())}")
    return listener


@contextlib.contextmanager
def next_use(listener: int) -> Iterator[tuple[str, Use] | None]:
    """Give the absolute path of the next call, if it has one. The call goes on when the block ends well."""
    received = bytearray(_NOTIFICATION.size)
    try:
        fcntl.ioctl(listener, _RECEIVE, received)
    except FileNotFoundError:  # A signal has interrupted the call.
        yield None
        return
    call_id, process, _, number, _, _, *arguments = _NOTIFICATION.unpack(received)
    yield _use_of(_BY_NUMBER[number], process, arguments)
    with contextlib.suppress(FileNotFoundError):
        fcntl.ioctl(listener, _SEND, _RESPONSE.pack(call_id, 0, 0, _CONTINUE))


def _use_of(call: _Call, process: int, arguments: list[int]) -> tuple[str, Use] | None:
    folder = ctypes.c_int(arguments.pop(0)).value if call.relative else _AT_FDCWD
    address, flags = arguments[:2]
    try:
        with Path(f"/proc/{process}/mem").open("rb", buffering=0) as memory:
            path = os.fsdecode(os.pread(memory.fileno(), _PATH_MAX, address).partition(b"\0")[0])
        if path and not path.startswith("/"):
            start = Path(f"/proc/{process}", "cwd" if folder == _AT_FDCWD else f"fd/{folder}").readlink()
            path = f"{start}/{path}"
    except PermissionError:
        raise
    except (OSError, OverflowError):  # The process has gone, or the kernel will refuse these arguments too.
        return None
    return (path, call.use or _use_by_flags(flags)) if path.startswith("/") else None


def _use_by_flags(flags: int) -> Use:
    if flags & os.O_PATH or flags & os.O_TMPFILE == os.O_TMPFILE:
        return Use.LOOK
    return Use.OVERWRITE if flags & os.O_CREAT and flags & (os.O_TRUNC | os.O_EXCL) else Use.READ
