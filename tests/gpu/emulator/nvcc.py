"""Stands in for nvcc. It writes NVRTC's real cubin, followed by the same kernels compiled for this machine.

The stand-in driver reads the cubin as NVIDIA's would, and runs what follows it. That checks the source and
its launches, but not the cubin's machine code.
"""

import itertools
import os
import platform
import re
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from farm.compiler.gpu import nvrtc

INCLUDE = Path(__file__).with_name("include")
MARK = b"farm-host-kernels"
FLAGS = [
    *("-std=c++17", "-O1", "-shared", "-fPIC", "-w", "-fno-strict-aliasing", "-fno-exceptions"),
    # Each access must stay as the kernel wrote it, and call the stand-in's check.
    *("-fsanitize-coverage=func,trace-loads,trace-stores", "-fno-sanitize-link-runtime"),
    *("-fno-builtin-memset", "-fno-builtin-memmove", "-mllvm", "-disable-loop-idiom-all"),
    *(["-mf16c"] if platform.machine() == "x86_64" else []),
]
ARRAY = r"__shared__ (?:alignas\(\d+\) |__align__\(\d+\) )?([\w ]+) (\w+)\[(\d*)\];"


def for_host(source):
    """A shared array becomes a pointer to the stand-in's, and each kernel gets an entry of one shape."""

    def with_pointers(kernel):
        numbers = itertools.count(1)

        def pointer(found):
            kind, name, size = found.groups()
            which = f"{next(numbers)}, sizeof({kind}) * {size}" if size else "0, 0"
            return f"{kind}* {name} = ({kind}*)emulate_shared({which});"

        return re.sub(f"(?:extern )?{ARRAY}", pointer, kernel)

    names = sorted(set(re.findall(r"__global__ void (?:__launch_bounds__\(.*?\) )?(\w+)\(", source)))
    entries = [f'extern "C" void emulate_{name}(void** a) {{ emulated_call({name}, a); }}' for name in names]
    kernels = "__global__".join(map(with_pointers, source.split("__global__")))
    return "\n".join(["#include <cuda.h>", kernels, *entries])


def host_library(source, arch, options, driver):
    defines = [f"-D__CUDA_ARCH__={arch.removeprefix('sm_').rstrip('af')}0"]
    defines += ["-DUSE_FAST_MATH"] if "--use_fast_math" in options else []
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "kernels.cc").write_text(for_host(source))
        command = ["clang++", *FLAGS, *defines, f"-I{INCLUDE}", "kernels.cc", driver, "-o", "kernels.so"]
        subprocess.run(command, cwd=scratch, check=True, env=os.environ | {"PATH": os.defpath})
        return Path(scratch, "kernels.so").read_bytes()


def main(driver, *arguments):
    compiler = nvrtc.installed()
    if "-o" not in arguments:
        print("release {}.{}".format(*compiler.version), *(f"'sm_{n}'" for n in compiler.architectures))
        return
    *_, output, file = arguments
    source, arch = Path(file).read_text(), arguments[1].removeprefix("-arch=")
    options = [word for word in arguments[2:] if word.startswith("--")]
    cubin, log = compiler.compile(source, arch, options)
    library = host_library(source, arch, options, driver)
    # The driver is given no size, and finds the end of a cubin by its last table.
    program_headers, section_headers = struct.unpack_from("<2Q", cubin, 32)
    sizes = struct.unpack_from("<4H", cubin, 54)
    end = max(program_headers + sizes[0] * sizes[1], section_headers + sizes[2] * sizes[3])
    Path(output).write_bytes(cubin[:end] + MARK + struct.pack("<Q", len(library)) + library)
    print(log)


if __name__ == "__main__":
    main(*sys.argv[1:])
