"""The default schedule in a device's bare runtime: NEON under qemu, and what the library needs at load."""

import numpy as np
import pytest

from farm.core.runs.workload import Suite, Workload
from tests.compiler import onnx_models, open_cases
from tests.compiler.cpu import patterns
from tests.support import lab

CONV = {"op": "conv2d", "in_channels": 5, "out_channels": 19, "height": 11, "width": 7}
WORKLOADS = {
    "matmul": {"op": "matmul", "m": 37, "n": 53, "k": 29},
    "dense-float16": {"op": "dense", "m": 13, "n": 40, "k": 31, "dtype": "float16"},
    "strided": CONV | {"batch": 2, "stride": 2, "dilation": 2},
    "depthwise": CONV | {"in_channels": 24, "out_channels": 24, "groups": 24},
    "winograd": CONV | {"out_channels": 20, "algorithm": "winograd"},
}
FUNCTIONS = """(float[5, 32] x) => (float[5, 32] y, float[5, 3] top, int64[5, 3] where) {
    e = Erf(x) s = Sin(e) y = Softmax(s) top, where = TopK(x, k) }"""


@pytest.fixture(scope="module")
def fleet(open_fleet, tmp_path_factory):
    folder = tmp_path_factory.mktemp("devices")
    return open_fleet(
        here={"local": True, "workdir": str(folder / "here")},
        arm={"local": True, "workdir": str(folder / "arm"), **lab.emulated_arm()},
    )


def assert_verified(fleet, folder, devices, workloads):
    results = fleet.run(
        lab.write(folder / "suite.yaml", workloads=workloads), devices, options=lab.QUICK
    ).results
    assert {(result.workload, result.error) for result in results} == {(name, None) for name in workloads}
    assert all(result.verified for result in results)


def test_operators_are_right_with_neon(fleet, tmp_path):
    assert_verified(fleet, tmp_path, "arm", WORKLOADS)


@pytest.mark.parametrize("device", ["here", "arm"])
def test_library_functions_and_sorting_need_nothing_but_the_runtime(fleet, tmp_path, device):
    model = onnx_models.write(tmp_path / "functions.onnx", FUNCTIONS, k=[3])
    assert_verified(fleet, tmp_path, device, {"functions": {"onnx": str(model)}})


@pytest.mark.faults
def test_networks_are_right_with_neon(fleet, tmp_path):
    networks = {name: {"model": name, "image_size": 64} for name in ("resnet18", "mobilenet_v2")}
    assert_verified(fleet, tmp_path, "arm", networks)


@pytest.mark.slow
def test_written_kernels_are_right_with_neon(fleet, tmp_path):
    assert_verified(fleet, tmp_path, "arm", patterns.suite(tmp_path))


def test_open_sizes_branches_and_counts_are_right_with_neon(fleet, tmp_path):
    workloads = []
    for name in ("attention", "if", "non-zero"):
        (folder := tmp_path / name).mkdir()
        workloads.append(Workload(name, open_cases.workload(folder, *open_cases.CASES[name])))
    results = fleet.run(Suite(tuple(workloads)), "arm", options=lab.QUICK).results
    assert [(result.error, result.verified) for result in results] == [(None, True)] * 7


def test_a_wrong_result_names_the_first_node_that_goes_wrong(fleet, tmp_path):
    # The sine of a huge number turns a rounding error into another value.
    graph = "(float[64] x) => (float[64] y) { t = Erf(x) m = Mul(t, huge) s = Sin(m) y = Add(s, x) }"
    model = onnx_models.write(tmp_path / "m.onnx", graph, huge=np.float32(1e7))
    (result,) = fleet.run(model, "here", options=lab.QUICK).results
    assert result.status == "wrong_result"
    assert 'The first to go wrong is node 2 (Sin), whose output "s"' in result.error
