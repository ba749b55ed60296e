"""The default schedule against NumPy, on shapes that no tile divides."""

import platform
import re
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from farm.compiler.explain import explain
from farm.core.runs.workload import Conv2d, Matmul
from farm.engines.build import build
from farm.workloads import operators
from tests.compiler.running import request, verified

AVX2 = {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "haswell"}
AVX512 = {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "skylake-avx512"}
NEON = {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "cortex-a76"}

# This machine's own vectors, and narrower ones that it can run too. Plain x86-64 has NEON's width.
RUNNABLE = ["llvm"]
if platform.machine() == "x86_64":
    RUNNABLE.append(AVX2 | {"mcpu": "x86-64"})
    if "avx2" in Path("/proc/cpuinfo").read_text():
        RUNNABLE.append(AVX2)

targets = st.sampled_from(RUNNABLE)
dtypes = st.sampled_from(["float32", "float32", "float32", "float16", "float64"])
sizes = st.integers(1, 70) | st.sampled_from([96, 127, 128, 131])


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


matmuls = st.builds(Matmul, st.sampled_from(["matmul", "dense"]), sizes, sizes, sizes, dtypes)
winograds = st.builds(
    Conv2d,
    batch=st.integers(1, 3),
    in_channels=st.integers(1, 33),
    out_channels=st.integers(1, 33),
    height=st.integers(3, 23),
    width=st.integers(3, 23),
    padding=pairs(0, 2),
    algorithm=st.just("winograd"),
    dtype=dtypes,
)


@st.composite
def convolutions(draw):
    groups = draw(st.sampled_from([1, 1, 1, 2, 3, 16, 19, 24]))
    channels = st.integers(1, 37) if groups <= 3 else st.sampled_from([1, 1, 1, 2, 4])
    conv = Conv2d(
        batch=draw(st.integers(1, 3)),
        in_channels=groups * draw(channels),
        out_channels=groups * draw(channels),
        height=draw(st.integers(1, 19)),
        width=draw(st.integers(1, 19)),
        kernel=draw(pairs(1, 5)),
        stride=draw(pairs(1, 3)),
        padding=draw(pairs(0, 2)),
        dilation=draw(pairs(1, 2)),
        groups=groups,
        dtype=draw(dtypes),
    )
    assume(min(operators.output(conv).shape) > 0)
    return conv


@pytest.mark.parametrize("examples", [15, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize("shapes", [matmuls, convolutions(), winograds], ids=["matmul", "direct", "winograd"])
def test_any_shape_is_right_and_scheduled(shapes, examples):
    @settings(max_examples=examples, deadline=None, derandomize=True, database=None)
    @given(shapes, targets)
    def check(operator, target):
        artifact = verified(operator, target=target)
        assert "unscheduled" not in {kernel.concern for kernel in artifact.kernels}

    check()


@pytest.mark.parametrize(
    "operator",
    [
        Matmul(m=9, n=7, k=5),
        Matmul("dense", 9, 7, 5),
        Conv2d(in_channels=3, out_channels=5, algorithm="winograd"),
    ],
)
def test_naive_is_right_and_says_that_it_is_unscheduled(operator):
    assert {(kernel.rule, kernel.concern) for kernel in verified(operator, "naive").kernels} == {
        ("naive", "unscheduled")
    }


def test_a_product_too_large_for_the_cache_is_right():
    verified(Matmul(m=601, n=520, k=1100))


def test_a_long_float16_sum_keeps_its_precision():
    for schedule in ("naive", "default"):
        verified(Matmul(m=8, n=8, k=20_000, dtype="float16"), schedule)


@pytest.mark.parametrize(
    ("target", "multiply_add"),
    [(AVX512, r"vfmadd\w+ps.*%zmm"), (AVX2, r"vfmadd\w+ps.*%ymm"), (NEON, r"fmla\s+v\d+\.4s")],
    ids=["avx512", "avx2", "neon"],
)
def test_the_inner_loop_is_vector_multiply_adds_without_spills(target, multiply_add):
    assembly = explain(request(Matmul(m=240, n=192, k=256), target=target), source=True).source
    runs = re.split(r"^\.LBB\w+:", assembly, flags=re.MULTILINE)
    inner = max(runs, key=lambda run: len(re.findall(multiply_add, run)))
    loop = re.split(r"\n\s+(?:j\w+|b\.\w+|cbnz)\s", inner)[0]
    assert len(re.findall(multiply_add, loop)) >= 12
    assert not re.search(r"%[yz]mm\d+, -?\d*\(%|st[rp]\s+q", loop)


def test_winograd_transforms_its_weights_before_the_timed_part():
    direct = build(request(Conv2d(in_channels=16, out_channels=16)))
    winograd = build(request(Conv2d(in_channels=16, out_channels=16, algorithm="winograd")))
    assert winograd.weights == 1
    assert (16, 16, 3, 3) not in [arg.shape for kernel in winograd.kernels for arg in kernel.args]
    assert "winograd transform" in {kernel.rule for kernel in winograd.kernels}
    assert "winograd transform" not in {kernel.rule for kernel in direct.kernels}
    assert winograd.flops == direct.flops == 2 * 16 * 16 * 9 * 28 * 28
