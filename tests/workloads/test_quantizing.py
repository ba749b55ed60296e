"""Any float model that runs can be made an int8 one."""

import numpy as np
import onnx
import pytest

from farm.core.errors import Unsupported
from farm.workloads import onnx_runtime
from farm.workloads.precision import quantizing
from farm.workloads.precision.editing import all_nodes
from tests.compiler import onnx_models
from tests.compiler.quantized import models

ROWS = "(float[4, 16] x) => (float[4, 16] y)"
W = {"w": (16, 16)}
BRANCHES = """s = ReduceSum<keepdims = 0>(x)  c = Greater(s, limit)  y = If(c) <
    then_branch = a () => (float[4, 16] r) { t = Tanh(x)  r = MatMul(t, w) },
    else_branch = b () => (float[4, 16] r) { t = Mul(x, ten)  r = MatMul(t, w) }>"""
LOOP = """y = Loop(rounds, , x) <body = b (int64 i, bool c, float[4, 16] h) => (bool d, float[4, 16] r) {
    d = Identity(c)  m = MatMul(h, w)  r = Tanh(m) }>"""
SCAN = """y = Scan(x) <num_scan_inputs = 1, scan_output_directions = [1],
    body = b (float[16] row) => (float[16] r) { r = MatMul(row, w) }>"""
TEN = {"ten": np.float32(10)}
CASES = {
    **{
        f"a bias of {shape}": ("y = Gemm(x, w, b)", W | {"b": shape}, 1)
        for shape in [(), (1,), (16,), (1, 16), (4, 1), (4, 16)]
    },
    "a scaled bias": ("y = Gemm<alpha = 0.5, beta = 3.0>(x, w, b)", W | {"b": (16,)}, 1),
    "a bias that varies": ("y = Gemm(x, w, x)", W, 1),
    "tiny weights": ("y = Gemm(x, w, b)", {"w": np.eye(16, dtype="f") * 1e-12, "b": (16,)}, 1),
    "shared": ("m = Gemm(x, w, b)  r = Relu(m)  y = Gemm(r, w, b)", W | {"b": (16,)}, 2),
    "shared across axes": ("m = MatMul(x, w)  y = Gemm<transB = 1>(m, w)", W, 2),
    "tied": (
        "t = Transpose(w)  m = MatMul(x, t)  g = Gather(w, i)  y = Add(m, g)",
        W | {"i": np.arange(4)},
        1,
    ),
    "weights first": ("y = MatMul(w, x)", {"w": (4, 4)}, 1),
    "stacked weights": (
        "m = MatMul(x, w)  y = ReduceSum<keepdims = 0>(m, a)",
        {"w": (3, 16, 16), "a": [0]},
        1,
    ),
    "names of a quantiser": (
        'x_scale = Relu(x)  "farm.added.0" = MatMul(x_scale, w)  w_quantized = MatMul(x, w)'
        '  y = Add("farm.added.0", w_quantized)',
        W,
        2,
    ),
    "both branches": (BRANCHES, W | TEN | {"limit": np.float32(0)}, 2),
    "a branch never taken": (BRANCHES, W | TEN | {"limit": np.float32(1e9)}, 1),
    "a loop": (LOOP, W | {"rounds": np.int64(2)}, 1),
    "a scan": (SCAN, W, 1),
}


def quantized(path):
    (declared,) = onnx.load(path).graph.input
    shape = [size.dim_value for size in declared.type.tensor_type.shape.dim]
    x = np.random.default_rng(0).uniform(-1, 1, shape).astype("float32")
    result = quantizing.quantized(quantizing.prepared(path), [[x], [-x]], quantizing.Recipe())
    onnx.checker.check_model(result, full_check=True)
    for each in (x, -x):
        (got,), (want,) = (onnx_runtime.outputs(model, {"x": each}) for model in (result, path))
        assert np.linalg.norm(got - want) < 0.06 * np.linalg.norm(want)
    return result


@pytest.mark.parametrize("opset", [13, 18])
@pytest.mark.parametrize("name", CASES)
def test_products_are_quantised_and_stay_near_the_float_model(tmp_path, name, opset):
    nodes, weights, products = CASES[name]
    path = onnx_models.write(tmp_path / "m.onnx", f"{ROWS} {{ {nodes} }}", opset, **weights)
    nodes = list(all_nodes(onnx.load(quantized(path)).graph))
    narrow = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    assert sum(n.op_type in ("MatMul", "Gemm") and narrow.issuperset(n.input) for n in nodes) == products


def test_onnxruntime_keeps_a_network_in_bytes_between_its_convolutions(tmp_path):
    onnxruntime = onnx_runtime.imported()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(quantized(models.mixed(tmp_path)), options)
    graph = onnx.load(tmp_path / "optimized.onnx", load_external_data=False).graph
    operators = [node.op_type for node in graph.node]
    assert operators.count("QLinearConv") == 4
    assert not {"Conv", "Relu", "Clip", "Concat", "MatMul"} & set(operators)


def test_samples_without_a_finite_range_are_refused(tmp_path):
    path = onnx_models.write(tmp_path / "m.onnx", f"{ROWS} {{ y = MatMul(x, w) }}", **W)
    with pytest.raises(Unsupported, match="finite values"):
        quantizing.quantized(
            quantizing.prepared(path), [[np.full((4, 16), np.inf, "float32")]], quantizing.Recipe()
        )
