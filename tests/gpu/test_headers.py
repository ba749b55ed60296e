"""The plug-ins declare the interfaces that they use. These tests hold them to their owners' headers."""

import re
import subprocess

import pytest

from farm.core.lab.device import Backend
from farm.toolchain import plugins, wheels
from tests.gpu import drivers
from tests.support.programs import need

SOURCES = plugins.SOURCES


def vendor_header(backend):
    if backend is Backend.CUDA:
        return ["-include", drivers.cuda_headers() / "cuda.h"]
    return ["-DCL_TARGET_OPENCL_VERSION=120", "-include", need("/usr/include/CL/cl.h", "opencl-c-headers")]


def clang(*arguments, source=None):
    options = ["-Wall", "-Wextra", "-Werror", "-isystem", plugins.ffi_headers()]
    done = subprocess.run(
        [need("clang", "clang"), *options, *arguments], input=source, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("backend", [Backend.CUDA, Backend.OPENCL])
def test_a_back_end_compiles_against_the_vendors_header(backend):
    sources = sorted(SOURCES.glob(f"{backend}/*.c"))
    assert len(sources) >= 3
    clang("-fsyntax-only", *vendor_header(backend), *sources)


@pytest.mark.parametrize("backend", [Backend.CUDA, Backend.OPENCL])
def test_constants_have_the_vendors_values(backend):
    constants = re.findall(
        r"^ +(\w+) = (-?\w+),$", (SOURCES / backend / f"{backend}_api.h").read_text(), re.MULTILINE
    )
    statuses = re.findall(r'\{(-\d+), "(\w+)"\}', (SOURCES / backend / f"{backend}_api.c").read_text())
    assert len(constants) >= 10
    checks = "".join(f'_Static_assert({a} == {b}, "{a}");\n' for a, b in constants + statuses)
    header = [str(part).replace("=120", "=300") for part in vendor_header(backend)]
    clang("-fsyntax-only", *header, "-x", "c", "-", source=checks)


def test_each_cuda_function_is_loaded_by_its_current_versioned_name():
    loaded = set(re.findall(r"X\((cu\w+)\)", (SOURCES / "cuda/cuda_api.h").read_text()))
    macros = clang("-E", "-dM", *vendor_header(Backend.CUDA), "-x", "c", "-", source="")
    superseded = set(re.findall(r"^#define (cu\w+) ", macros, re.MULTILINE))
    assert "cuMemAlloc" in superseded
    assert "cuMemAlloc_v2" in loaded
    assert not loaded & superseded


def virtual_methods(header, name):
    text = re.sub(r"/\*.*?\*/|//[^\n]*", "", header.read_text(), flags=re.DOTALL)
    body = re.search(rf"^class (?:\w+ )?{name}\b[^;{{]*\{{.*?^\}};", text, re.DOTALL | re.MULTILINE)[0]
    found = re.findall(r"virtual [^(]*?(~?\w+)\(([^)]*)\)", body)
    return [(method, parameters.count(",") + bool(parameters)) for method, parameters in found]


@pytest.mark.parametrize(
    ("package", "header", "name"),
    [
        ("tvm", "tvm/runtime/device_api.h", "DeviceAPI"),
        ("tvm", "tvm/runtime/timer.h", "TimerNode"),
        ("tvm_ffi", "tvm/ffi/extra/module.h", "ModuleObj"),
    ],
)
def test_virtual_methods_are_in_tvms_order(package, header, name):
    theirs = virtual_methods(wheels.package_folder(package) / "include" / header, name)
    assert len(theirs) >= 4
    assert virtual_methods(SOURCES / "tvm/tvm_classes.h", name) == theirs


@pytest.mark.parametrize("backend", [Backend.CUDA, Backend.OPENCL])
@pytest.mark.parametrize("arch", ["x86_64", "aarch64"])
def test_a_device_needs_only_glibc_2_27(backend, arch):
    for built in (plugins.plugin(backend, arch), plugins.describer(backend, arch)):
        command = [need("readelf", "binutils"), "--file-header", "--dynamic", "--version-info", built]
        facts = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        assert {"x86_64": "X86-64", "aarch64": "AArch64"}[arch] in facts
        assert set(re.findall(r"\(NEEDED\).*\[([a-z+_]+)", facts)) <= {"libc", "libdl", "libpthread", "ld"}
        assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", facts))) <= 27
