import numpy as np
import pytest

from farm import OnnxModel, SizeRange
from farm.core.errors import InputError
from farm.workloads import onnx_file, onnx_inputs
from tests.compiler import onnx_models


def inputs(tmp_path, graph, shapes=None, **weights):
    file = onnx_models.write(tmp_path / "m.onnx", graph, **weights)
    graph = onnx_file.read(file).graph
    return onnx_inputs.arrays(graph, onnx_inputs.resolve(graph, OnnxModel(file, shapes or {}), {}), {})


@pytest.mark.parametrize("batch", ["N", "batch_size", "?"])
def test_a_lone_batch_dimension_is_one(tmp_path, batch):
    assert inputs(tmp_path, f"(float[{batch}, 3] x) => (float[?, 3] y) {{ y = Relu(x) }}")["x"].shape == (
        1,
        3,
    )


@pytest.mark.parametrize(
    ("shape", "asked"), [("seq_len, 3", "seq_len: N"), ("n, n", "n: N"), ("?, 3, ?", r"x: \[1, 3, N\]")]
)
def test_other_open_dimensions_are_asked_for(tmp_path, shape, asked):
    with pytest.raises(InputError, match=asked):
        inputs(tmp_path, f"(float[{shape}] x) => (float[?] y) {{ y = Relu(x) }}")


def test_one_whole_shape_sets_the_symbols_of_other_inputs(tmp_path):
    graph = "(float[b, n] x, float[b, n] z) => (float[b, n] y) { y = Add(x, z) }"
    assert inputs(tmp_path, graph, {"x": (2, 5)})["z"].shape == (2, 5)


def test_integers_stay_in_range(tmp_path):
    graph = """(int32[500] ids, int64[500] attention_mask, int64[500] divisor) => (float[?] y) {
        wide = Cast <to = 7> (ids) y = Gather(large, wide) z = Gather <axis = 1> (small, wide)
        q = Div(attention_mask, divisor) }"""
    found = inputs(tmp_path, graph, large=(50,), small=(2, 7))
    assert set(found["ids"]) == set(range(7)) and found["ids"].dtype == np.int32
    assert found["attention_mask"].all() and found["divisor"].all()


DECODER = """(float[b, new] x, float[b, past] cache, float[b, "past + new"] mask) => (float[?, ?] y) {
    y = Concat <axis = 1> (cache, x) }"""


@pytest.mark.parametrize(("past", "length"), [(0, 1), (7, 8), (SizeRange(0, 9), 5)])
def test_a_dimension_that_is_arithmetic_follows_the_others(tmp_path, past, length):
    assert inputs(tmp_path, DECODER, {"new": 1, "past": past})["mask"].shape == (1, length)
    with pytest.raises(InputError, match="leaves the size of past open"):
        inputs(tmp_path, DECODER, {"new": 1})


def test_a_whole_shape_can_be_one_size_of_a_range(tmp_path):
    shapes = {"new": 1, "past": SizeRange(0, 9), "cache": (1, 7)}
    assert inputs(tmp_path, DECODER, shapes)["mask"].shape == (1, 8)


def test_only_ranges_and_what_follows_them_stay_open(tmp_path):
    file = onnx_models.write(tmp_path / "m.onnx", DECODER)
    graph = onnx_file.read(file).graph
    given = {"mask": np.ones((1, 4)), "cache": np.ones((1, 3))}
    ranges = onnx_inputs.fix_shapes(graph, OnnxModel(file, {"new": 1, "cache": (1, SizeRange(0, 9))}), given)
    assert ranges == {"past": (0, 9)}
    assert list(map(onnx_inputs.fixed_dimensions, graph.input)) == [(1, 1), (1, "past"), (1, "past + 1")]


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"cache": (1, 12)}, r"past=0\.\.9\], not \[1, 12"),
        ({"cache": (1, 3), "mask": (1, 9)}, r"\[1, 4\], not"),
    ],
)
def test_given_inputs_must_fit_the_range(tmp_path, given, said):
    file = onnx_models.write(tmp_path / "m.onnx", DECODER)
    arrays = {name: np.ones(shape) for name, shape in given.items()}
    with pytest.raises(InputError, match=said):
        onnx_inputs.resolve(
            onnx_file.read(file).graph, OnnxModel(file, {"new": 1, "past": SizeRange(0, 9)}), arrays
        )


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "int64", "uint64"])
def test_integers_that_are_data_cover_their_type(tmp_path, dtype):
    found = inputs(
        tmp_path, f"({dtype}[64] x) => (float[64] y) {{ f = Cast <to = 1> (x) y = Mul(f, w) }}", w=(1,)
    )
    assert (found["x"].min(), found["x"].max()) == (np.iinfo(dtype).min, np.iinfo(dtype).max)


@pytest.mark.parametrize(
    ("body", "least", "most"),
    [
        ("s = Mul(x, x) y = Cast <to = 1> (s)", -1024, 1023),
        ("f = Cast <to = 1> (x) y = Sin(f)", -1024, 1023),
        ("s = Add(x, x) y = Gather(w, s)", 0, 1),
        ("f = Cast <to = 1> (x) m = ReduceMax(f) n = Cast <to = 7> (m) y = ConstantOfShape(n)", 0, 1),
    ],
)
def test_integers_that_could_overflow_or_be_a_size_stay_small(tmp_path, body, least, most):
    found = inputs(tmp_path, f"(int64[64] x) => (float[?] y) {{ {body} }}", w=(4,))["x"]
    assert (found.min(), found.max()) == (least, most)
