"""The native parts of the engines besides TVM: our shim for each, and its makers' libraries."""

from __future__ import annotations

import threading
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from farm.core.artifact import LIBRARY
from farm.core.bundle import Bundle, Wheel
from farm.core.errors import BuildFailed, FarmError
from farm.toolchain import plugins, runtime, wheels, zig

SOURCES = zig.NATIVE / "engines"


@dataclass(frozen=True)
class Libraries:
    bundle: Bundle
    folder: Path
    licenses: tuple[Path, ...]


_fetching: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
_fetched: dict[str, Libraries] = {}


def shim(source: Path, arch: str) -> Path:
    flags = (*runtime.PROGRAM_FLAGS, "-shared", "-fPIC", "-fvisibility=hidden", "-I", SOURCES)
    arguments = (*flags, "-isystem", plugins.ffi_headers(), SOURCES / "entry.c", source)
    return zig.build_native(LIBRARY, SOURCES, "cc", arch, arguments)


def libraries(wheel: Wheel, arch: str) -> Libraries:
    """Return a wheel's libraries, downloaded the first time. A whole lab shares one download."""
    key, count = wheel.sha256[arch], len(wheel.libraries)
    with _fetching[key]:
        try:
            paths = wheels.unpacked(wheel, arch)
            if key not in _fetched or _fetched[key].folder != paths[0].parent:
                _fetched[key] = Libraries(Bundle.of(paths[:count]), paths[0].parent, tuple(paths[count:]))
        except (FarmError, OSError) as error:
            raise BuildFailed(str(error)) from None
        return _fetched[key]
