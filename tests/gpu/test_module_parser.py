"""The module parser under AddressSanitizer and UndefinedBehaviorSanitizer."""

import subprocess
from pathlib import Path

import pytest

from farm.toolchain import plugins
from tests.gpu.modules import FLOAT32, INT32, POINTER, kernel, module, size, text
from tests.support.programs import lacking, need

AXES = [f"{kind}Idx.{axis}" for kind in ("block", "thread") for axis in "xyz"]
WHOLE = module(
    kernel("work", [POINTER, INT32, FLOAT32], [*AXES, "tirx.use_dyn_shared_memory"], [0, 0, 0]),
    kernel("other"),
    code="// Function: other\n{}\n// Function: work\n{}\n",
)
HOSTILE = [
    text("cl") + size(2**64 - 1),
    text("cl") + size(2**61),
    size(2**64 - 1),
    module(text("k") + text("k") + size(2**62) + size(0) + size(0)),
    module(kernel(arguments=[POINTER] * 512)),
    module(kernel(arguments=[POINTER] * 513)),
    module(kernel(extents=["threadIdx.x"] * 8)),
    module(kernel(extents=["threadIdx.w", "x" * 20_000])),
    module(kernel("a\0b")),
    module(kernel("n" * 20_000)),
    module(kernel(""), code="// Function: "),
    module(kernel(), code="\0// Function: work\n"),
    WHOLE + b"\0",
]


@pytest.fixture(scope="module")
def fuzzer(tmp_path_factory):
    program = tmp_path_factory.mktemp("fuzzer") / "fuzz"
    sources = [Path(__file__).with_name("fuzz_module.c")]
    sources += [plugins.SOURCES / name for name in ("runtime/module.c", "runtime/launch.c", "error.c")]
    options = ["-g", "-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"]
    includes = ["-iquote", plugins.SOURCES, "-isystem", plugins.ffi_headers()]
    command = [need("clang", "clang"), *options, *includes, *sources, "-o", program]
    done = subprocess.run(command, capture_output=True, text=True)
    if "libclang_rt" in done.stderr:
        lacking("clang's sanitizers are missing: apt-get install libclang-rt-dev")
    assert done.returncode == 0, done.stderr
    return program


def fuzz(fuzzer, folder, inputs, runs):
    for number, content in enumerate(inputs):
        (folder / f"{number}.bin").write_bytes(content)
    # The peak that -rss_limit_mb looks at is inherited from pytest. Leaks and large allocations still fail.
    command = [fuzzer, folder, f"-runs={runs}", "-seed=1", "-malloc_limit_mb=16", "-rss_limit_mb=0"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-4000:]
    assert "Done" in done.stderr


def test_every_truncation_and_hostile_size_is_safe(fuzzer, tmp_path):
    fuzz(fuzzer, tmp_path, [*(WHOLE[:length] for length in range(len(WHOLE) + 1)), *HOSTILE], runs=0)


@pytest.mark.parametrize("runs", [10_000, pytest.param(2_000_000, marks=pytest.mark.slow)])
def test_mutations_are_safe(fuzzer, tmp_path, runs):
    fuzz(fuzzer, tmp_path, [WHOLE], runs)
