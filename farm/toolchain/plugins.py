"""The GPU plug-in for TVM's runtime, and the program that describes the GPU which it would use."""

from __future__ import annotations

from pathlib import Path

from farm.core.device import Backend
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
    # With no C++ library linked, nothing else may refer to one. See tvm_classes.h.
    "-fno-rtti",
    "-funwind-tables",
)
_PLUGIN_CORE = (
    "gpu.c",
    "launch.c",
    "memory.c",
    "module.c",
    "recording.c",
    "tvm_calls.cc",
    "tvm_device.cc",
    "tvm_module.cc",
    "tvm_recording.cc",
    "tvm_timer.cc",
)


def plugin(backend: Backend, arch: str) -> Path:
    """Load it after TVM's runtime libraries, whose symbols it needs to be global."""
    shared = [SOURCES / name for name in (*_PLUGIN_CORE, *_discovery(backend))]
    sources = sorted({*shared, *SOURCES.glob(f"{backend}/*.c")})
    arguments: list[str | Path] = [*_FLAGS, *_PLUGIN_FLAGS, "-isystem", ffi_headers(), *sources]
    return zig.build_native(PLUGIN, SOURCES, "cc", arch, [*arguments, "-ldl", "-lpthread"])


def describer(backend: Backend, arch: str) -> Path:
    """It prints what `farm.devices.gpu.gpu_platform` reads, or else the fix on stderr and exits 1."""
    sources = [SOURCES / name for name in ("describe.c", *_discovery(backend))]
    return zig.build_native(DESCRIBER, SOURCES, "cc", arch, [*_FLAGS, *sources, "-ldl"])


def ffi_headers() -> Path:
    """Return the folder of tvm-ffi's C headers, found without loading its library."""
    return wheels.package_folder("tvm_ffi") / "include"


def _discovery(backend: Backend) -> tuple[str, ...]:
    if backend is Backend.CPU:
        raise ValueError("a CPU needs no plug-in")
    return ("error.c", "settings.c", f"{backend}/{backend}_api.c", f"{backend}/{backend}_device.c")
