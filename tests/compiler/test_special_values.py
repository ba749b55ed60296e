"""NaN, infinities, overflow and signed zeros come out as in NumPy, on every back end."""

import numpy as np
import pytest

from farm import OnnxModel
from farm.core.lab.device import Backend
from farm.core.runs.artifact import BuildRequest
from farm.core.runs.variant import Variant
from farm.core.runs.workload import Workload
from farm.engines.build import build
from tests.compiler import onnx_models, special_cases
from tests.compiler.gpu import platforms
from tests.compiler.running import request, run
from tests.gpu import drivers
from tests.gpu.sessions import ARCH, MALI, Session, pocl_session, session
from tests.support import lab

TOLERANCES = {"float16": (1e-2, 2e-3), "float32": (1e-5, 1e-6), "float64": (1e-7, 1e-12)}
ARM = {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "cortex-a76"}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def model(folder, dtype):
    file, tame = special_cases.write(folder, dtype)
    return OnnxModel(file, inputs=tame)


def assert_as_numpy(runner, artifact, dtype):
    outputs = runner(artifact, list(special_cases.inputs(dtype).values()))
    wrong = {}
    for got, (text, wanted) in zip(outputs, special_cases.expected(dtype).items(), strict=True):
        assert got.shape == wanted.shape, text
        with np.errstate(all="ignore"):
            right = np.isclose(got, wanted, *TOLERANCES[dtype], equal_nan=True)
        if text in special_cases.SIGNED_ZEROS:
            right &= (wanted != 0) | (np.signbit(got) == np.signbit(wanted))
        if not right.all():
            wrong[text] = f"at {np.argwhere(~right).tolist()}: {got[~right]}, not {wanted[~right]}"
    assert not wrong, wrong


@pytest.mark.parametrize(
    ("dtype", "schedule"),
    [
        ("float32", "default"),
        slow("float16", "default"),
        slow("float64", "default"),
        slow("float32", "naive"),
    ],
)
def test_on_this_cpu(tmp_path, dtype, schedule):
    assert_as_numpy(run, build(request(model(tmp_path, dtype), schedule)), dtype)


@pytest.mark.parametrize("dtype", ["float32", slow("float16")])
def test_with_neon(open_fleet, tmp_path, dtype):
    artifact = build(request(model(tmp_path, dtype), target=ARM))
    fleet = open_fleet(arm={"local": True, "workdir": str(tmp_path / "arm"), **lab.emulated_arm()})
    with fleet.lease("arm") as remote:
        assert_as_numpy(Session(remote, Backend.CPU).run, artifact, dtype)


@pytest.mark.parametrize("target", [slow("opencl"), slow(MALI)], ids=["opencl", "mali"])
def test_with_opencl(tmp_path, target):
    artifact = build(request(model(tmp_path, "float32"), target=target))
    with pocl_session() as pocl:
        assert_as_numpy(pocl.run, artifact, "float32")


def for_cuda(definition):
    platform = platforms.cuda("sm_87", ARCH, multiprocessors=16)
    return build(BuildRequest(Workload("test", definition), Variant(), platform))


@pytest.mark.parametrize("dtype", [slow("float32"), slow("float16")])
def test_with_emulated_cuda(tmp_path, monkeypatch, dtype):
    emulator = drivers.Emulator(tmp_path)
    monkeypatch.setenv("FARM_NVCC", str(emulator.nvcc))
    artifact = for_cuda(model(tmp_path, dtype))
    with session(Backend.CUDA, emulator.variables) as opened:
        assert_as_numpy(opened.run, artifact, dtype)


@pytest.mark.parametrize("dtype", [slow("float32"), slow("float16")])
def test_nvidias_compiler_takes_the_code(tmp_path, dtype):
    assert for_cuda(model(tmp_path, dtype)).kernels


def outputs_of(folder, graph, *inputs, **weights):
    return run(build(request(OnnxModel(onnx_models.write(folder / "m.onnx", graph, **weights)))), inputs)


def test_quantising_takes_nan_to_the_lowest_step_as_onnxruntime_does(tmp_path):
    graph = "(float[20] x) => (int8[20] y) { y = QuantizeLinear(x, scale, zero) }"
    x = np.float32([np.nan, -np.inf, np.inf, 1] * 5)
    (got,) = outputs_of(tmp_path, graph, x, scale=np.float32(0.5), zero=np.int8(3))
    assert got.tolist() == [-128, -128, 127, 5] * 5


def test_argmax_of_integers_at_their_limit_is_a_place(tmp_path):
    graph = "(uint8[2, 9] x) => (int64[2, 1] y) { y = ArgMax <axis = 1> (x) }"
    (got,) = outputs_of(tmp_path, graph, np.uint8([[0] * 9, [0] * 8 + [1]]))
    assert got.tolist() == [[0], [8]]


def test_a_long_chain_of_maxima_compiles(tmp_path):
    nodes = " ".join(f"a{n} = Add(m{n}, one) m{n + 1} = Max(x, a{n})" for n in range(20))
    graph = f"(float[16] m0, float[16] x) => (float[16] m20) {{ {nodes} }}"
    (got,) = outputs_of(tmp_path, graph, np.float32([0, np.nan] * 8), np.zeros(16, "f"), one=np.float32(1))
    np.testing.assert_array_equal(got, [20, np.nan] * 8)
