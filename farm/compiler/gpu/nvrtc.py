"""NVIDIA's run-time compiler from PyPI: the installed release, and those that other devices need.

TVM's own wrapper insists on an installed toolkit, and NVIDIA's bindings serve one major release.
"""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Container, Sequence
from dataclasses import dataclass
from importlib import util
from pathlib import Path
from typing import Any

from farm.core.errors import BuildFailed, FarmError
from farm.toolchain import wheels

_LOG_CHARACTERS = 1500
_FIRST_WITH_CACHE = (12, 9)
_LC_GLOBAL_LOCALE = ctypes.c_void_p(-1)
# TVM's source expects these from the host's headers, which NVRTC does not have.
_PRELUDE = """\
#include <cuda/std/cstdint>
#include <cuda/std/limits>
using namespace cuda::std;
#define INFINITY (cuda::std::numeric_limits<float>::infinity())
"""


@dataclass(frozen=True)
class Release:
    version: tuple[int, int]
    architectures: Container[int]
    requirements: tuple[str, ...]


# Their files would overwrite the installed release's, so they go into the cache.
OTHER_RELEASES = (
    Release(
        (11, 8),
        range(35, 91),
        (
            "nvidia-cuda-nvrtc-cu11==11.8.89",
            "nvidia-cuda-runtime-cu11==11.8.89",
            "nvidia-cuda-cccl-cu11==11.8.89.post1",
            "nvidia-cuda-nvcc-cu11==11.8.89",
        ),
    ),
    Release(
        (13, 0),
        range(75, 122),
        (
            "nvidia-cuda-nvrtc==13.0.88",
            "nvidia-cuda-runtime==13.0.96",
            "nvidia-cuda-cccl==13.0.85",
            "nvidia-cuda-crt==13.0.88",
        ),
    ),
)


class Nvrtc:
    def __init__(self, folder: Path, includes: Sequence[Path]) -> None:
        # It opens its built-ins by name alone, which works once they are loaded.
        for name in ("libnvrtc-builtins.so.*", "libnvrtc.so.*"):
            self._library = ctypes.CDLL(str(next(folder.glob(name))))
        self._library.nvrtcGetErrorString.restype = ctypes.c_char_p
        self._includes = includes
        major, minor, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        self._call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
        self._call("nvrtcGetNumSupportedArchs", ctypes.byref(count))
        self._call("nvrtcGetSupportedArchs", known := (ctypes.c_int * count.value)())
        self.version, self.architectures = (major.value, minor.value), frozenset(known)

    def compile(self, source: str, arch: str, options: Sequence[str]) -> tuple[bytes, str]:
        """The cubin and the log."""
        text = _PRELUDE + source.replace("#include <cuda.h>", "")
        words = [f"--gpu-architecture={arch}", "--std=c++17", "-default-device", *options]
        words += [f"-I{path}" for path in self._includes]
        if self.version >= _FIRST_WITH_CACHE:  # A cached compile would not report registers.
            words.append("--no-cache")
        program = ctypes.c_void_p()
        self._call("nvrtcCreateProgram", ctypes.byref(program), text.encode(), b"kernels.cu", 0, None, None)
        try:
            listed = (ctypes.c_char_p * len(words))(*map(os.fsencode, words))
            failed = self._library.nvrtcCompileProgram(program, len(words), listed)
            log = self._fetch(program, "nvrtcGetProgramLog").rstrip(b"\0").decode(errors="replace")
            if failed:
                reason = log[max(log.rfind("\n", 0, log.find("error")), 0) :].strip()[:_LOG_CHARACTERS]
                raise BuildFailed(f"NVRTC cannot compile the kernels for {arch}: {reason}")
            return self._fetch(program, "nvrtcGetCUBIN"), log
        finally:
            self._library.nvrtcDestroyProgram(ctypes.byref(program))
            # NVRTC 11 leaves this thread in the "C" locale, where Python reads text as ASCII.
            ctypes.CDLL(None).uselocale(_LC_GLOBAL_LOCALE)

    def _fetch(self, program: ctypes.c_void_p, function: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"{function}Size", program, ctypes.byref(size))
        self._call(function, program, content := ctypes.create_string_buffer(size.value))
        return content.raw

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise BuildFailed(f"NVRTC failed with {self._library.nvrtcGetErrorString(status).decode()}")


@functools.cache
def installed() -> Nvrtc | None:
    """From the `cuda` extra."""
    spec = util.find_spec("nvidia")
    roots = [Path(root) for root in (spec.submodule_search_locations or ())] if spec else []
    return next((_in(root) for root in roots if any(root.glob("cuda_nvrtc/lib/libnvrtc.so.*"))), None)


@functools.cache
def fetched(release: Release) -> Nvrtc:
    try:
        return _in(wheels.unpacked_packages(release.requirements) / "nvidia")
    except FarmError as error:
        raise BuildFailed(
            "this device needs NVRTC {}.{}, and ".format(*release.version) + str(error)
        ) from None


def _in(root: Path) -> Nvrtc:
    """CUDA 13's wheels share one folder. Earlier ones have one each."""
    if (root / "cuda_nvrtc").is_dir():
        names = ("cuda_runtime", "cuda_cccl", "cuda_nvcc")
        return Nvrtc(root / "cuda_nvrtc/lib", [root / name / "include" for name in names])
    return Nvrtc(root / "cu13/lib", [root / "cu13/include", root / "cu13/include/cccl"])
