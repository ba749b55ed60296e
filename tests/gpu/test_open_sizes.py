"""One GPU build is right for every size and every path, on PoCL and in the CUDA emulator."""

import dataclasses
import functools

import pytest

from farm.core.lab.device import Backend
from farm.engines.build import build
from tests.compiler import open_cases, running
from tests.compiler.gpu import platforms
from tests.gpu import drivers, sessions


def cases(*quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in open_cases.CASES]


def assert_right(opened, request, name):
    run = functools.partial(opened.run, build(request))
    open_cases.assert_right(run, request.workload.definition, open_cases.CASES[name][1])


@pytest.mark.parametrize("name", cases("product", "counted loop", "non-zero"))
def test_on_opencl(tmp_path, name):
    model = open_cases.workload(tmp_path, *open_cases.CASES[name])
    with sessions.pocl_session() as opened:
        assert_right(opened, running.request(model, target=sessions.MALI), name)


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    return drivers.Emulator(tmp_path_factory.mktemp("emulator"))


@pytest.mark.parametrize("name", cases("if on a size", "transposed"))
def test_on_cuda(tmp_path, monkeypatch, emulator, name):
    monkeypatch.setenv("FARM_NVCC", str(emulator.nvcc))
    request = running.request(open_cases.workload(tmp_path, *open_cases.CASES[name]))
    with sessions.session(Backend.CUDA, emulator.variables) as opened:
        assert_right(
            opened, dataclasses.replace(request, platform=platforms.cuda("sm_87", sessions.ARCH)), name
        )
