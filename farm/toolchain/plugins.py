"""The GPU plug-in for TVM's runtime, and the program that describes the GPU which it would use."""

from __future__ import annotations

from pathlib import Path

from farm.core.lab.device import Backend
from farm.toolchain import wheels, zig

PLUGIN = "libfarm_gpu.so"
DESCRIBER = "farm-gpu"
SOURCES = zig.NATIVE / "gpu"

_FLAGS = ("-O2", "-s", "-Wall", "-Wextra", "-Werror")
_PLUGIN_FLAGS = (
    "-shared",
    "-fPIC",
    "-fvisibility=hidden",
    "-fvisibility-inlines-hidden",
    # With no C++ library linked, nothing else may refer to one. See tvm/tvm_classes.h.
    "-fno-rtti",
    # For plain -funwind-tables, zig spends five seconds on a second build of its own runtime library.
    "-fasynchronous-unwind-tables",
)


def plugin(backend: Backend, arch: str) -> Path:
    """Load it after TVM's runtime libraries, whose symbols it needs to be global."""
    sources = _sources(backend, "runtime/*.c", "tvm/*.cc", f"{backend}/*.c")
    arguments: list[str | Path] = [*_FLAGS, *_PLUGIN_FLAGS, "-isystem", ffi_headers(), *sources]
    arguments += [f"-Wl,-soname,{own_name(backend)}", "-ldl", "-lpthread"]
    return zig.build_native(PLUGIN, SOURCES, "cc", arch, arguments)


def own_name(backend: Backend) -> str:
    """Return the name by which a process can tell that it has loaded this back end's plug-in."""
    return f"libfarm_gpu_{backend}.so"


def describer(backend: Backend, arch: str) -> Path:
    """It prints what `farm.devices.gpu.gpu_platform` reads, or else the fix on stderr and exits 1."""
    sources = _sources(backend, "describe.c")
    return zig.build_native(DESCRIBER, SOURCES, "cc", arch, [*_FLAGS, *sources, "-ldl"])


def ffi_headers() -> Path:
    """Return the folder of tvm-ffi's C headers, found without loading its library."""
    return wheels.package_folder("tvm_ffi") / "include"


def _sources(backend: Backend, *patterns: str) -> list[Path]:
    """Return the files that match, with those that find the GPU."""
    if backend is Backend.CPU:
        raise ValueError("a CPU needs no plug-in")
    finding = ("error.c", "discovery/*.c", f"{backend}/*_api.c", f"{backend}/*_device.c")
    return sorted({file for pattern in (*finding, *patterns) for file in SOURCES.glob(pattern)})
