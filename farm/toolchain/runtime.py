"""The files that make a device able to serve a lease."""

from __future__ import annotations

import functools
import threading
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from farm.core.lab.device import Backend
from farm.core.runs.bundle import Bundle
from farm.toolchain import plugins, wheels, zig

AGENT = "farm-agent"
GPU_DESCRIBER = "farm-gpu"
PROGRAM_FLAGS = (
    *("-std=gnu11", "-D_GNU_SOURCE", "-O2", "-s", "-ldl", "-lpthread"),
    *("-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror"),
)

_preparing: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)


@dataclass(frozen=True)
class Runtime:
    bundle: Bundle
    sources: dict[str, Path]
    libraries: tuple[str, ...]
    """What the agent loads, in order."""


def agent(arch: str) -> Path:
    folder = zig.NATIVE / "agent"
    headers, sources = plugins.ffi_headers(), sorted(folder.glob("*.c"))
    return zig.build_native(AGENT, zig.NATIVE, "cc", arch, [*PROGRAM_FLAGS, "-isystem", headers, *sources])


def runtime(arch: str, backend: Backend, own_libraries: bool) -> Runtime:
    """With `own_libraries` the device has a TVM build of its own, and is sent only our programs."""
    # A whole lab asks at once, and one download is enough.
    with _preparing[arch]:
        known = _runtime(arch, backend, own_libraries)
        if all(path.exists() for path in known.sources.values()):
            return known
        _runtime.cache_clear()
        return _runtime(arch, backend, own_libraries)


@functools.cache
def _runtime(arch: str, backend: Backend, own_libraries: bool) -> Runtime:
    libraries = [] if own_libraries else list(wheels.runtime_libraries(arch))
    programs = [agent(arch)]
    if backend is not Backend.CPU:
        programs.append(plugins.describer(backend, arch))
        if not own_libraries:
            libraries.append(plugins.plugin(backend, arch))
    paths = [*programs, *libraries]
    return Runtime(Bundle.of(paths), {p.name: p for p in paths}, tuple(p.name for p in libraries))
