"""`FARM_INVENTORY=lab.yaml pytest -m hardware` runs these on every GPU of that inventory."""

import os

import numpy as np
import pytest
import tvm

import farm
from farm.core.lab.device import Backend
from farm.devices.gpu import device_index
from tests.gpu import kernels
from tests.support.lab import QUICK, write

pytestmark = [pytest.mark.hardware, pytest.mark.timeout(3600)]

INVENTORY = os.environ.get("FARM_INVENTORY")
WORKLOADS = {
    "matmul": {"op": "matmul"},
    "odd-matmul": {"op": "matmul", "m": 127, "n": 67, "k": 33},
    "dense": {"op": "dense"},
    "direct": {"op": "conv2d"},
    "winograd": {"op": "conv2d", "algorithm": "winograd"},
    "depthwise": {"op": "conv2d", "groups": 128},
    "attention": {"python": f"{kernels.__file__}:attention_pieces"},
    "tiny": {"python": f"{kernels.__file__}:tiny"},
    "resnet18": {"model": "resnet18"},
}


@pytest.fixture(scope="module")
def gpus():
    if not INVENTORY:
        pytest.skip("set FARM_INVENTORY to an inventory with GPUs")
    found = [d for d in farm.load_inventory(INVENTORY).devices if d.enabled and d.backend is not Backend.CPU]
    if not found:
        pytest.skip(f"{INVENTORY} has no GPU")
    return found


@pytest.fixture(scope="module")
def fleet(gpus, module_home):
    with farm.connect(INVENTORY) as connected:
        yield connected


@pytest.fixture
def run(fleet, gpus, tmp_path):
    def run_(workload, schedule="default"):
        suite = write(tmp_path / "suite.yaml", workloads={"test": workload})
        results = fleet.run(suite, [gpu.name for gpu in gpus], schedules=schedule, options=QUICK).results
        assert len(results) == len(gpus)
        return results

    return run_


def failures(results):
    return {
        result.device: result.error for result in results if not (result.status == "ok" and result.verified)
    }


@pytest.mark.parametrize("name", WORKLOADS)
def test_it_is_verified(run, name):
    assert failures(run(WORKLOADS[name])) == {}


def test_naive_is_verified(run):
    assert failures(run(WORKLOADS["direct"], "naive")) == {}


def test_float16_is_verified_or_refused_with_the_reason(run):
    for error in failures(run({"op": "matmul", "dtype": "float16"})).values():
        assert "uses float16, which" in error


def test_a_tensor_beyond_the_gpus_memory_is_an_error_that_the_session_survives(fleet, gpus):
    for gpu in gpus:
        with fleet.lease(gpu.name) as remote:
            device = remote.device(str(gpu.backend), device_index(gpu))
            with pytest.raises(Exception, match=r"(?i)out of memory|CL_INVALID_BUFFER_SIZE"):
                tvm.runtime.empty((2**42,), "float32", device)
            values = np.arange(1000, dtype="float32")
            np.testing.assert_array_equal(tvm.runtime.tensor(values, device).numpy(), values)
