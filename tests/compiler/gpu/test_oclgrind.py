"""The OpenCL rules under Oclgrind, which reports races, uninitialised values and misuse of the API."""

from pathlib import Path

import pytest

from farm.core.lab.device import Backend
from farm.core.runs.workload import Conv2d, Matmul
from tests.gpu import modules
from tests.gpu.sessions import MALI, built, from_python, session
from tests.support.programs import need

CHECKS = ("DATA_RACES", "UNINITIALIZED", "CHECK_API")
SMALL = {"in_channels": 8, "out_channels": 8, "height": 8, "width": 8}


@pytest.fixture
def log(tmp_path):
    return tmp_path / "oclgrind.log"


@pytest.fixture
def oclgrind(log):
    library = Path(need("oclgrind", "oclgrind")).parents[1] / "lib/oclgrind/liboclgrind-rt.so"
    variables = {"FARM_GPU_LIBRARY": str(library), "OCLGRIND_LOG": str(log)}
    # Its check of initialisation does not know an instruction that the optimiser makes.
    variables["OCLGRIND_BUILD_OPTIONS"] = "-cl-opt-disable"
    with session(Backend.OPENCL, variables | {f"OCLGRIND_{check}": "1" for check in CHECKS}) as opened:
        yield opened


@pytest.mark.parametrize("target", ["opencl", MALI], ids=["opencl", "mali"])
@pytest.mark.parametrize(
    "definition",
    [
        from_python("small_network"),
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in (
                Matmul(m=19, n=22, k=130),
                Matmul("dense", m=1, n=16, k=256),
                Conv2d(**SMALL, groups=8),
                Conv2d(**SMALL, groups=2, stride=(2, 2)),
                Conv2d(**SMALL, algorithm="winograd"),
                from_python("attention_pieces"),
            )
        ),
    ],
    ids=["network", "matmul", "vector", "depthwise", "grouped", "winograd", "attention"],
)
def test_oclgrind_finds_nothing(oclgrind, log, definition, target):
    oclgrind.verify(built(definition, target))
    assert log.read_text() == ""


def test_oclgrind_finds_a_missing_barrier(oclgrind, log):
    code = "__kernel void work() { __local int a[2]; a[get_local_id(0)] = 1; a[1 - get_local_id(0)]++; }"
    oclgrind.load_bytes(modules.module(modules.kernel(), code=f"// Function: work\n{code}"))["work"](1, 2)
    oclgrind.device.sync()
    assert "data race" in log.read_text()
