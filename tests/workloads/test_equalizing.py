"""Equalising changes nothing in floats, and rescues int8 where channels differ widely."""

import numpy as np
import onnx
import pytest

from farm.core.errors import BuildFailed, Unsupported
from farm.core.runs.workload import Compute
from farm.measure.accuracy import cosine
from farm.workloads.precision import losses, noise, quantizing
from farm.workloads.precision.quantizing import Recipe
from tests.compiler import onnx_models

RANDOM = np.random.default_rng(0)
SIZES = np.float32([30, *[1] * 7])
PICTURE = "(float[1, 8, 6, 6] x) => (float[1, 8, 6, 6] y)"
GRAPHS = {
    "through a Relu": PICTURE + "{ [a] p = Conv(x, loud, b) r = Relu(p) [z] y = Conv(r, quiet) }",
    "into a depthwise one": PICTURE + "{ [a] p = Conv(x, loud, b) [z] y = Conv <group = 8> (p, deep) }",
    "into groups": PICTURE + "{ [a] p = Conv(x, loud, b) [z] y = Conv <group = 2> (p, halves) }",
    "through floats": PICTURE
    + "{ [a] p = Conv(x, loud, b) s = Sigmoid(p) r = Mul(p, s) [z] y = Conv <group = 8> (r, deep) }",
    "into two products": "(float[2, 6, 8] x) => (float[2, 6, 8] y)"
    + "{ r = Mul(x, sizes) [a] p = MatMul(r, rows) [z] q = MatMul(r, rows) y = Add(p, q) }",
    "into a transposed one": "(float[6, 8] x) => (float[6, 8] y)"
    + "{ r = Mul(x, sizes) [z] y = Gemm <transB = 1> (r, columns) }",
}
SQUARE = np.float32(RANDOM.normal(size=(8, 8)))
WEIGHTS = {
    "loud": (SQUARE * SIZES[:, None])[..., None, None],
    "b": SIZES / 2,
    "quiet": (SQUARE / SIZES)[..., None, None],
    "deep": (SQUARE[0] / SIZES).reshape(8, 1, 1, 1),
    "halves": (SQUARE[:, :4] / np.repeat(SIZES.reshape(2, 4), 4, axis=0))[..., None, None],
    "sizes": SIZES,
    "rows": SQUARE / SIZES[:, None],
    "columns": SQUARE / SIZES,
}


def prepared(folder, graph):
    (folder / "model").mkdir()
    used = {name: array for name, array in WEIGHTS.items() if f" {name})" in graph or f" {name}," in graph}
    path = quantizing.prepared(onnx_models.write(folder / "model/m.onnx", graph, **used))
    shape = [size.dim_value for size in onnx.load(path).graph.input[0].type.tensor_type.shape.dim]
    return path, [[each] for each in np.float32(np.random.default_rng(1).uniform(-1, 1, (33, *shape)))]


@pytest.mark.parametrize("rounds_results", [False, True])
@pytest.mark.parametrize("graph", GRAPHS.values(), ids=GRAPHS)
def test_it_keeps_the_float_model_and_more_than_halves_the_error(tmp_path, graph, rounds_results):
    path, (unseen, *samples) = prepared(tmp_path, graph)
    measured, recipe = quantizing.calibrated(path, samples), Recipe((), rounds_results)
    (expected,) = noise.onnx_run(path)(unseen)
    even = quantizing.saved_beside(path, quantizing.equalized(path, measured, recipe)[0], "even")
    np.testing.assert_allclose(noise.onnx_run(even)(unseen)[0], expected, atol=1e-4)
    plain, equalized = (
        np.linalg.norm(noise.onnx_run(quantizing.written(path, each, recipe))(unseen)[0] - expected)
        for each in (type(measured)(measured.ranges, {}), measured)
    )
    assert equalized < plain / 2


@pytest.mark.parametrize(("patterns", "narrow"), [((), "az"), (("a",), "z"), (("[y-z]",), "a")])
def test_layers_are_kept_in_float_by_name_or_glob(tmp_path, patterns, narrow):
    path, (unseen, *samples) = prepared(tmp_path, GRAPHS["through a Relu"])
    graph = onnx.load(result := quantizing.quantized(path, samples, Recipe(patterns))).graph
    floats = {tensor.name for tensor in graph.initializer}
    assert "".join(n.name for n in graph.node if n.op_type == "Conv" and n.input[1] not in floats) == narrow
    assert cosine(*(noise.onnx_run(each)(unseen)[0] for each in (result, path))) > 0.999


def test_a_layer_that_is_kept_in_float_loses_nothing(tmp_path):
    path, samples = prepared(tmp_path, GRAPHS["through a Relu"])
    (loss,) = losses.by_layer(path, Compute.INT8, samples, samples, Recipe(("a",)))
    assert (loss.node, loss.multiplications) == ("z", 8 * 8 * 6 * 6)


def test_a_name_that_matches_nothing_or_everything_is_refused(tmp_path):
    path, samples = prepared(tmp_path, GRAPHS["through a Relu"])
    with pytest.raises(BuildFailed, match='no layer "zz"; did you mean "z"'):
        quantizing.quantized(path, samples, Recipe(("zz",)))
    with pytest.raises(Unsupported, match="leaves it no layer"):
        quantizing.quantized(path, samples, Recipe(("*",)))
