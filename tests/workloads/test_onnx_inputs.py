import numpy as np
import pytest

from farm import OnnxModel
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
