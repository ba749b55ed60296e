"""A right result is never called wrong, whichever side is the less exact."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from farm import OnnxModel
from farm.core.errors import BuildFailed, WrongResult
from farm.core.runs.stages import Stages
from farm.engines.build import build
from farm.measure.verify import verify
from farm.workloads import float64, onnx_runtime
from farm.workloads.models import model_case
from farm.workloads.precision import unsigned_weights
from tests.compiler import onnx_models
from tests.compiler.quantized import models
from tests.compiler.running import expected, request, run, verified

FULL = np.full((32, 8), 127, np.int8)
QDQ = "q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)"
SATURATING = {
    "shared": f"""{QDQ}  v = DequantizeLinear(w, s, z)  u = DequantizeLinear(w, s, z)
        a = MatMul(d, v)  b = MatMul(d, u)  y = Add(a, b)""",
    "transposed, with no zero point": f"""{QDQ}  v = DequantizeLinear<axis = 0>(t, each)  u = Transpose(v)
        a = MatMul(d, u)  y = Add(a, a)""",
    "dynamic and shared": """q, k, n = DynamicQuantizeLinear(x)  a = MatMulInteger(q, w, n)
        b = MatMulInteger(q, w, n, z)  c = Add(a, b)  f = Cast<to = 1>(c)  y = Mul(f, k)""",
    "signed operators": """q = QuantizeLinear(x, s, z)  a = QLinearMatMul(q, s, z, w, s, z, step, z)
        d = DequantizeLinear(a, step, z)  y = Add(d, d)""",
}


def given(folder, graph, x, **weights):
    np.savez(folder / "x.npz", x=x)
    return OnnxModel(onnx_models.write(folder / "m.onnx", graph, **weights), inputs=folder / "x.npz")


@pytest.mark.parametrize("name", SATURATING)
def test_onnxruntime_sums_exactly_as_an_engine_and_as_the_reference(tmp_path, name):
    graph = f"(float[2, 32] x) => (float[2, 8] y) {{ {SATURATING[name]} }}"
    weights = {"w": FULL, "t": FULL.T, "s": np.float32(1), "z": np.int8(0), "step": np.float32(32 * 127)}
    path = onnx_models.write(tmp_path / "m.onnx", graph, **weights, each=np.ones(8, "f"))
    inputs, model = {"x": np.full((2, 32), 127, "f")}, onnx.load(path)
    unsigned_weights.convert(model, tmp_path, also_dequantized=True)
    engine = onnx_runtime.imported().InferenceSession(model.SerializeToString())
    for (got,) in (engine.run(None, inputs), onnx_runtime.outputs(path, inputs)):
        np.testing.assert_allclose(got, 2 * 32 * 127 * 127, 1e-6)


def test_unsigned_weights_keep_the_axis_of_a_transposed_filters_scales(tmp_path):
    graph = f"""(float[1, 4, 3, 3] x) => (float[1, 4, 1, 1] y) {{ {QDQ}
        v = DequantizeLinear<axis = 0>(w, each)  t = Transpose<perm = [1, 0, 2, 3]>(v)  c = Conv(d, t)
        r = QuantizeLinear(c, s, z)  y = DequantizeLinear(r, s, z) }}"""
    weights = {"w": np.full((4, 4, 3, 3), 100, np.int8), "each": np.float32([1, 2, 3, 4]) / 1000}
    model = onnx.load(onnx_models.write(tmp_path / "m.onnx", graph, **weights, s=np.float32(1), z=np.int8(0)))
    unsigned_weights.convert(model, tmp_path, also_dequantized=True)
    engine = onnx_runtime.imported().InferenceSession(model.SerializeToString())
    assert engine.run(None, {"x": np.ones((1, 4, 3, 3), "f")})[0].ravel().tolist() == [9] * 4


def test_a_4_bit_reference_is_exact_and_only_another_engine_may_round(tmp_path):
    exact = expected(build(request(OnnxModel(models.in_bits(tmp_path, 5)))))
    path = models.in_bits(tmp_path, 5, level=4)
    for engine_rounds in (False, True):
        with model_case(
            request(OnnxModel(path)).workload, Stages(), True, None, engine_rounds=engine_rounds
        ) as case:
            np.testing.assert_array_equal(case.expected[0], exact[0])
        rounded = onnx_runtime.imported().InferenceSession(path).run(None, {"x": case.inputs[0]})
        if engine_rounds:
            verify(rounded, case.expected, case.reference)
            rounded = [exact[0] * 1.1]
        with pytest.raises(WrongResult):
            verify(rounded, case.expected, case.reference)


def test_float64_settles_a_tiny_sigmoid(tmp_path):
    graph = (
        "(float[64] x) => (float[64] y) { c = Constant<value_float = 1.0>()  m = Mul(x, c)  y = Sigmoid(m) }"
    )
    asked = request(given(tmp_path, graph, np.full(64, -13.19, "f")))
    usual, settled = build(asked), build(replace(asked, in_float64=True))
    with pytest.raises(WrongResult):
        verify(run(usual), expected(usual), usual.reference)
    verify(run(settled), expected(settled), settled.reference)
    assert (settled.reference.source, settled.digest) == ("float64", usual.digest)


def test_float64_does_not_excuse_a_wrong_translation(tmp_path):
    model = given(tmp_path, "(float[4] x) => (float[4] y) { y = Neg(x) }", np.ones(4, "f"))
    with model_case(request(model).workload, Stages(), True, None) as case:
        other = case.expecting([np.ones(4, "f")], replace(case.reference, source="PyTorch"))
        with pytest.raises(BuildFailed, match="differs from PyTorch"):
            float64.settled(other, 1)


@pytest.mark.parametrize(
    "nodes",
    [
        "p = Pow(x, two)  m = ReduceMean<axes = [-1]>(p)  e = Add(m, two)  s = Sqrt(e)  y = Div(x, s)",
        "p = Mul(x, x)  m = ReduceSum(p)  s = Sqrt(m)  r = Reciprocal(s)  y = Mul(x, r)",
        "t = Sqrt(x)  p = Exp(t)  m = ReduceSum(p)  y = Div(p, m)",
    ],
    ids=["rms", "l2", "softmax"],
)
def test_a_written_out_norm_does_not_overflow_float16(tmp_path, nodes):
    x = np.random.default_rng(0).uniform(250, 330, (4, 64)).astype("float16")
    verified(given(tmp_path, f"(float16[4, 64] x) => (float16[4, 64] y) {{ {nodes} }}", x, two=np.float16(2)))
