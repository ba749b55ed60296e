"""Compiles CUDA source on the controller into a cubin that the device's driver can load."""

from __future__ import annotations

import functools
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from farm.compiler.gpu import nvrtc
from farm.core.errors import BuildFailed, Unsupported
from farm.core.lab.platform import Gpu, Platform

NVCC_VARIABLE = "FARM_NVCC"

# All of --use_fast_math but its functions, of which powf is NaN for any negative base.
_OPTIONS = ("--ftz=true", "--prec-div=false", "--prec-sqrt=false", "--fmad=true", "--ptxas-options=-v")
_NVCC_SECONDS = 900
_LOG_CHARACTERS = 1500
# From CUDA 11 on, a driver loads cubins from any toolkit of its own major version.
_FIRST_MINOR_COMPATIBLE = 11
# Jetsons promise no binary compatibility, with each other or with desktop GPUs.
_TEGRA = {(5, 3), (6, 2), (7, 2), (8, 7), (10, 1), (11, 0)}
# nvcc refuses a newer g++, though it only preprocesses with it. By the first release that takes each.
_NEWEST_GCC = {(0, 0): 8, (11, 0): 9, (11, 1): 10, (11, 4): 11, (12, 0): 12, (12, 4): 13, (12, 8): 14}
_OLDEST_GCC = 5
_USAGE = re.compile(
    r"Function properties for (\w+)\n\D*(\d+) bytes stack frame, (\d+) bytes spill stores.*\n"
    r".*Used (\d+) registers(?:.*?(\d+) bytes smem)?"
)


@dataclass(frozen=True)
class Usage:
    """What the assembler reports of one kernel."""

    registers: int
    spill_bytes: int
    stack_bytes: int
    shared_bytes: int


@dataclass(frozen=True)
class Cubin:
    content: bytes
    log: str

    @property
    def usage(self) -> dict[str, Usage]:
        return {
            name: Usage(int(registers), int(spilled), int(stack), int(shared or 0))
            for name, stack, spilled, registers, shared in _USAGE.findall(self.log)
        }


@dataclass(frozen=True)
class Compiler:
    name: str
    version: tuple[int, int]
    architectures: frozenset[int]
    compile: Callable[[str, str], Cubin]
    """From source and an architecture such as `sm_87`."""

    def __str__(self) -> str:
        return "{} {}.{}".format(self.name, *self.version)


def is_available() -> bool:
    return bool(os.environ.get(NVCC_VARIABLE) or nvrtc.installed() or shutil.which("nvcc"))


def compile_source(source: str, platform: Platform) -> Cubin:
    return choose_compiler(platform).compile(source, str(platform.target["arch"]))


def choose_compiler(platform: Platform) -> Compiler:
    """The first whose cubins the device can load."""
    arch = str(platform.target.get("arch"))
    parts = re.fullmatch(r"sm_(\d{2,3})([af]?)", arch)
    if parts is None:
        raise BuildFailed("a cuda target needs an architecture, as in {kind: cuda, arch: sm_87}")
    number, gpu = int(parts[1]), platform.gpu
    if gpu is not None:
        _check_generation(arch, divmod(number, 10), parts[2] == "a", gpu)
    problems = []
    for compiler in _compilers(number, gpu):
        if number not in compiler.architectures:
            problems.append(f"{compiler} does not compile for {arch}")
        elif gpu is not None and not _driver_loads(gpu.driver, compiler.version):
            problems.append(
                f"the driver of {gpu.name}, for CUDA {gpu.driver}, cannot load what {compiler} makes"
            )
        else:
            return compiler
    if not problems:
        raise BuildFailed(
            f"there is no CUDA compiler; install the extra (`pip install '.[cuda]'`), or set {NVCC_VARIABLE}"
        )
    fix = f"set {NVCC_VARIABLE} on the controller to an nvcc that knows {arch}"
    if gpu is not None and gpu.driver:
        fix += f" and is no newer than CUDA {gpu.driver}, or update the device's driver"
    raise Unsupported(f"{', and '.join(problems)}; {fix}")


def _check_generation(arch: str, built: tuple[int, int], is_specific: bool, gpu: Gpu) -> None:
    has = gpu.compute_capability
    if has is None or built == has:
        return
    if is_specific or _TEGRA & {built, has} or built[0] != has[0] or built[1] > has[1]:
        raise Unsupported(
            f"a cubin for {arch} does not run on {gpu.name} (compute capability {has[0]}.{has[1]}); "
            f"set the target's arch to sm_{has[0]}{has[1]}, or remove `target` to use the probed one"
        )


def _driver_loads(driver: str, toolkit: tuple[int, int]) -> bool:
    if not driver:
        return True
    major, minor = map(int, driver.split("."))
    return toolkit <= (major, minor) or toolkit[0] == major >= _FIRST_MINOR_COMPATIBLE


def _compilers(arch: int, gpu: Gpu | None) -> Iterator[Compiler]:
    """A named nvcc comes first, but one farm can have devices that need another."""
    if named := os.environ.get(NVCC_VARIABLE):
        yield _nvcc(named)
    if installed := nvrtc.installed():
        yield _nvrtc(installed)
    if on_path := shutil.which("nvcc"):
        yield _nvcc(on_path)
    for release in nvrtc.OTHER_RELEASES if installed else ():
        if arch in release.architectures and (gpu is None or _driver_loads(gpu.driver, release.version)):
            yield _nvrtc(nvrtc.fetched(release))


def _nvrtc(library: nvrtc.Nvrtc) -> Compiler:
    def compile_with(source: str, arch: str) -> Cubin:
        return Cubin(*library.compile(source, arch, _OPTIONS))

    return Compiler("NVRTC", library.version, library.architectures, compile_with)


def _nvcc(program: str) -> Compiler:
    version = re.search(r"release (\d+)\.(\d+)", _run([program, "--version"]))
    if version is None:
        raise BuildFailed(f"{program} prints no CUDA release for --version; set {NVCC_VARIABLE} to an nvcc")
    # --list-gpu-code would be neater, but CUDA 10, which a Jetson Nano needs, lacks it.
    known = re.findall(r"'sm_(\d+)'", _run([program, "--help"]))
    release = (int(version[1]), int(version[2]))
    compile_with = functools.partial(_compile_with_nvcc, program, release)
    return Compiler("nvcc", release, frozenset(map(int, known)), compile_with)


def _compile_with_nvcc(program: str, release: tuple[int, int], source: str, arch: str) -> Cubin:
    newest = max(gcc for first, gcc in _NEWEST_GCC.items() if first <= release)
    hosts = filter(None, (shutil.which(f"g++-{gcc}") for gcc in range(newest, _OLDEST_GCC - 1, -1)))
    options = [*_OPTIONS, *(["-ccbin", host] if (host := next(hosts, None)) else [])]
    with tempfile.TemporaryDirectory(prefix="farm-nvcc-") as scratch:
        kernels, cubin = Path(scratch, "kernels.cu"), Path(scratch, "kernels.cubin")
        kernels.write_text(source)
        try:
            log = _run([program, "--cubin", f"-arch={arch}", *options, "-o", str(cubin), str(kernels)])
        except BuildFailed as error:
            if "unsupported GNU version" not in str(error):
                raise
            raise BuildFailed(
                f"{program} needs g++ {newest} or older; put one on the controller's PATH as g++-{newest}"
            ) from None
        return Cubin(cubin.read_bytes(), log)


def _run(command: list[str]) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_NVCC_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BuildFailed(
            f"cannot run {command[0]} ({error}); set {NVCC_VARIABLE} to a working nvcc"
        ) from None
    if done.returncode:
        raise BuildFailed(f"{command[0]} failed: {(done.stderr or done.stdout).strip()[:_LOG_CHARACTERS]}")
    return done.stdout + done.stderr
