"""Builds the stand-in drivers. Only CUDA's computes anything, and only with `Emulator`'s nvcc."""

import functools
import hashlib
import shlex
import shutil
import sys
from importlib import util
from pathlib import Path

from farm.toolchain import zig
from tests.gpu.sessions import ARCH
from tests.support.programs import lacking, need

SOURCES = Path(__file__).with_name("standins")


def nvidia_file(package, path):
    spec = util.find_spec("nvidia") and util.find_spec(f"nvidia.{package}")
    found = Path(next(iter(spec.submodule_search_locations)), path) if spec else None
    if found is None or not found.exists():
        lacking(f"nvidia/{package}/{path} is missing: pip install -e '.[dev]'")
    return found


def cuda_headers():
    return nvidia_file("cuda_runtime", "include")


def _library(name, source, *options):
    flags = ["-shared", "-fPIC", "-O1", "-Wall", "-Werror", f"-Wl,-soname,{name}"]
    return zig.build_native(name, SOURCES, "cc", ARCH, [*flags, SOURCES / source, *options])


@functools.cache
def opencl():
    need("/usr/include/CL/cl.h", "opencl-c-headers")
    return _library("libmali.so", "opencl.c", "-Wl,-z,lazy", "-idirafter", "/usr/include")


@functools.cache
def cuda():
    emulation = ["-O2", "-Wl,-Bsymbolic", SOURCES / "threads.c", SOURCES / "memory.c"]
    return _library("libcuda.so.1", "cuda.c", "-isystem", cuda_headers(), *emulation)


@functools.cache
def cudart():
    versions = f"-Wl,--version-script={SOURCES / 'cudart.map'}"
    return _library("libcudart.so.13", "cudart.c", "-isystem", cuda_headers(), versions, cuda())


class StandIn:
    """One stand-in driver under its usual name, with its log."""

    def __init__(self, folder, *libraries):
        folder.mkdir(exist_ok=True)
        for library in libraries:
            shutil.copy(library, folder)
        self._log = folder / "calls.log"
        self._log.write_text("")
        self.variables = {
            "FARM_GPU_LIBRARY": libraries[0].name,
            "LD_LIBRARY_PATH": str(folder),
            "STANDIN_LOG": str(self._log),
        }

    def calls(self, start=""):
        return [line for line in self._log.read_text().splitlines() if line.startswith(start)]


class Emulator(StandIn):
    """A CUDA GPU on this CPU. Build with `nvcc` as FARM_NVCC, and start through `program`."""

    def __init__(self, folder):
        super().__init__(folder, cuda())
        need("clang++", "clang")
        script = Path(__file__).with_name("emulator") / "nvcc.py"
        # Its path is part of each artifact's key, so artifacts are kept until the emulator changes.
        digest = hashlib.sha256(cuda().read_bytes())
        for file in sorted([script, *script.parent.glob("include/*")]):
            digest.update(file.read_bytes())
        self.nvcc = cuda().with_name(f"nvcc-{digest.hexdigest()[:12]}")
        self.program = folder / "emulate"
        variables = [f"{name}={value}" for name, value in self.variables.items()]
        for program, command in (
            (self.nvcc, [sys.executable, str(script), str(cuda())]),
            (self.program, [shutil.which("env"), *variables]),
        ):
            text = f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n'
            # The time of nvcc's file is part of the key too, and another process may be building with it.
            if not (program.exists() and program.read_text() == text):
                program.write_text(text)
                program.chmod(0o755)
