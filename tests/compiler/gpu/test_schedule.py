"""Each rule's kernels are run on PoCL and compared with a reference."""

import os
import re
import subprocess

import pytest

from farm.compiler import inspection
from farm.compiler.gpu import limits
from farm.compiler.gpu.schedule import schedule_kernel
from farm.compiler.pipeline import fused_kernels
from farm.compiler.targets import resolve
from farm.core.runs.workload import Conv2d, Matmul, Network, Schedule, Workload
from tests.compiler.gpu import platforms
from tests.gpu import kernels
from tests.gpu.sessions import MALI, built, compiled, from_python, pocl_session
from tests.support.programs import need

SMALL = {"in_channels": 8, "out_channels": 12, "height": 12, "width": 12}
CONV = Conv2d(**SMALL)
MATMUL = Matmul(m=64, n=64, k=64)


@pytest.fixture(scope="module")
def pocl():
    with pocl_session() as opened:
        yield opened


def rules(artifact):
    return {kernel.rule for kernel in artifact.kernels}


def unscheduled(definition, platform):
    return [func for func, _ in fused_kernels(Workload("test", definition), platform).values()]


def opencl_source(definition, target, schedule=Schedule.DEFAULT, in_float16=False):
    platform = resolve(target, None)
    func = max(unscheduled(definition, platform), key=inspection.flops)
    scheduled = schedule_kernel(func, platform, schedule, in_float16)[0].with_attr("global_symbol", "main")
    return compiled(scheduled, target).imports[0].inspect_source("cl")


@pytest.mark.parametrize(
    ("definition", "rule"),
    [
        (MATMUL, "mali-matmul"),
        (Matmul("dense", m=12, n=20, k=24), "mali-matmul"),
        (Matmul("dense", m=1, n=1000, k=32), "mali-matmul"),
        (Matmul(m=127, n=67, k=33), "mali-matmul"),
        (Matmul(m=1, n=1, k=5), "mali-matmul"),
        (Matmul(m=6, n=8, k=4, dtype="float64"), "mali-matmul"),
        (CONV, "mali-conv"),
        (Conv2d(**SMALL, kernel=(1, 1), padding=(0, 0)), "mali-conv"),
        (Conv2d(**SMALL, dilation=(12, 12), padding=(12, 12)), "mali-conv"),
        (Conv2d(**SMALL, groups=4, batch=2, kernel=(2, 4)), "mali-conv"),
        (Conv2d(in_channels=8, out_channels=8, height=7, width=7, groups=8), "mali-depthwise"),
        (Conv2d(in_channels=4, out_channels=4, groups=4, kernel=(5, 5), stride=(2, 2)), "mali-depthwise"),
        (
            Conv2d(
                in_channels=3,
                out_channels=8,
                height=16,
                width=16,
                kernel=(7, 7),
                stride=(2, 2),
                padding=(3, 3),
            ),
            "mali-conv",
        ),
    ],
    ids=[
        "square",
        "dense",
        "vector",
        "primes",
        "dot",
        "float64",
        "3x3",
        "1x1",
        "dilated",
        "grouped",
        "depthwise",
        "strided depthwise",
        "stem",
    ],
)
def test_malis_rules_are_right(pocl, definition, rule):
    artifact = built(definition, MALI)
    assert rules(artifact) == {rule}
    pocl.verify(artifact)


@pytest.mark.parametrize(
    ("definition", "rule", "concern"),
    [
        (Matmul(m=65, n=33, k=20), "gpu-matmul", None),
        (Matmul("dense", m=1, n=128, k=512), "gpu-gemv", None),
        (CONV, "gpu-matmul", None),
        (Conv2d(in_channels=8, out_channels=8, height=7, width=7, groups=8), "gpu-depthwise", None),
        (from_python("centred_rows"), "gpu-reduction", None),
        (from_python("running_sum"), "one thread", "unscheduled"),
    ],
    ids=["matmul", "vector", "conv", "depthwise", "two stages", "dependent loop"],
)
def test_other_gpus_get_general_rules_and_a_mark_where_none_fits(pocl, definition, rule, concern):
    artifact = built(definition, "opencl")
    summing = [kernel for kernel in artifact.kernels if not kernel.name.startswith("transpose")]
    assert [(kernel.rule, kernel.concern) for kernel in summing] == [(rule, concern)]
    pocl.verify(artifact)


@pytest.mark.parametrize("target", ["opencl", MALI], ids=["opencl", "mali"])
def test_layers_of_other_kinds_all_get_a_rule(pocl, target):
    artifact = built(from_python("attention_pieces"), target)
    assert {kernel.concern for kernel in artifact.kernels} == {None}
    pocl.verify(artifact)


@pytest.mark.parametrize("definition", [CONV, from_python("centred_rows")], ids=["conv", "two stages"])
def test_naive_is_right_and_marked(pocl, definition):
    artifact = built(definition, MALI, "naive")
    assert [(kernel.rule, kernel.concern) for kernel in artifact.kernels] == [("naive", "unscheduled")]
    pocl.verify(artifact)


def test_naive_binds_threads_and_does_nothing_else():
    source = opencl_source(MATMUL, MALI, Schedule.NAIVE)
    assert "get_local_id" in source
    assert not re.search(r"vload|__local|float \w+\[", source)


@pytest.mark.parametrize(
    ("definition", "operands"),
    [(MATMUL, ["a", "b"]), (Matmul("dense", 64, 64, 64), ["a", "b"]), (CONV, ["pad_temp"])],
    ids=["matmul", "dense", "conv"],
)
def test_mali_loads_vectors_into_a_register_tile_without_local_memory(definition, operands):
    source = opencl_source(definition, MALI)
    assert len(re.findall(r"(?i)vload4\(0, (?!\w+_local)\w+", source)) >= len(operands)
    assert re.search(r"float4 \w+_local\w*\[4\];", source)
    assert not re.search("__local|barrier", source)
    assert re.search("__local", opencl_source(definition, "opencl"))


@pytest.mark.parametrize("in_float16", [False, True])
@pytest.mark.parametrize(
    "definition",
    [Matmul(m=64, n=64, k=64, dtype="float16"), Conv2d(dtype="float16"), Conv2d(dtype="float16", groups=128)],
    ids=["matmul", "conv", "depthwise"],
)
def test_malis_float16_kernels_are_valid_opencl_and_widen_once_a_run(definition, in_float16):
    """Debian's PoCL has no float16, so these are only compiled."""
    source = opencl_source(definition, MALI, in_float16=in_float16)
    updates = [
        line
        for line in source.splitlines()
        if "*" in line and re.match(r" *(\w+_local\w*\[\d+\]) = .*\1", line)
    ]
    widenings = {len(re.findall(r"convert_float|\(float\)", line)) for line in updates}
    assert widenings == {1 if in_float16 else 2}
    assert "vload" in source or definition.groups > 1
    command = [need("clang", "clang"), "-x", "cl", "-cl-std=CL1.2", "--target=spir64", "-fsyntax-only", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "target", ["opencl", MALI, {"kind": "cuda", "arch": "sm_87"}], ids=["opencl", "mali", "cuda"]
)
@pytest.mark.parametrize("schedule", [Schedule.NAIVE, Schedule.DEFAULT])
def test_no_rule_exceeds_the_probed_limits_whatever_the_target_says(target, schedule):
    platform = platforms.platform(
        target, platforms.MALI_G52, max_threads_per_block=24, max_shared_memory_bytes=512
    )
    for definition in (MATMUL, Matmul("dense", m=1), from_python("centred_rows")):
        for func in unscheduled(definition, platform):
            need = limits.needed(schedule_kernel(func, platform, schedule)[0])
            assert 1 < need.threads <= 24
            assert need.total_shared_bytes <= 512


def test_malis_work_groups_are_small_on_the_largest_mali():
    platform = resolve(MALI | {"max_threads_per_block": 1024}, None)
    for func in unscheduled(from_python("attention_pieces"), platform):
        assert limits.needed(schedule_kernel(func, platform, Schedule.DEFAULT)[0]).threads <= 64


def test_a_function_with_threads_of_its_own_is_left_alone():
    func = kernels.increment(128)
    scheduled, rule, concern = schedule_kernel(func, resolve(MALI, None), Schedule.DEFAULT)
    assert scheduled.same_as(func)
    assert (rule, concern) == ("as written", None)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["resnet18", "mobilenet_v2"])
def test_malis_rules_cover_whole_networks(pocl, model):
    artifact = built(Network(model, image_size=64), MALI)
    assert rules(artifact) <= {"mali-conv", "mali-depthwise", "mali-matmul", "mali-window", "gpu-elementwise"}
    pocl.verify(artifact)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["resnet18", "mobilenet_v2"])
def test_malis_float16_arithmetic_keeps_a_network_within_its_tolerance(model):
    if "FARM_TEST_FLOAT16_ICD" not in os.environ:
        pytest.skip(
            "set FARM_TEST_FLOAT16_ICD to the .icd file of an OpenCL with float16, such as Intel's for CPUs"
        )
    with pocl_session(OCL_ICD_VENDORS=os.environ["FARM_TEST_FLOAT16_ICD"]) as opened:
        opened.verify(built(Network(model, image_size=64, dtype="float16"), MALI))


def test_shared_buffers_that_tvm_overlays_are_counted_once():
    assert limits.needed(kernels.two_stagings(16384)).total_shared_bytes == 16384 * 4
