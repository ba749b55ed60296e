"""Whatever the importer takes from the sample's values is recorded, with the node."""

import numpy as np
import onnx
import pytest

from farm import OnnxModel
from farm.compiler.frontend.load import load
from farm.core.runs.stages import Stages
from farm.core.runs.workload import Workload
from tests.compiler import onnx_models

BRANCHES = """<then_branch = t () => (float[4] a) { a = Relu(x) },
    else_branch = e () => (float[4] b) { b = Neg(x) }>"""
BODY = "<body = b (int64 i, bool c, float[4] v) => (bool d, float[4] w) { d = %s w = Tanh(v) }>"
FROM_VALUES = {
    "If": f"s = ReduceSum <keepdims = 0> (x) c = Greater(s, zero) [here] y = If {BRANCHES} (c)",
    "Loop": f"k = Squeeze(n) [here] y = Loop {BODY % 'Identity(c)'} (k, yes, x)",
    "NonZero": "[here] p = NonZero(x) f = Cast <to = 1> (p) y = ReduceSum(f)",
    "Compress": "c = Greater(x, zero) [here] y = Compress(x, c)",
    "Unique": "[here] y = Unique(x)",
    "TopK": "[here] y, i = TopK(x, n)",
    "Slice": "[here] y = Slice(x, n, four)",
    "Tile": "[here] y = Tile(x, n)",
    "CumSum": "m = Sub(n, n) k = Squeeze(m) [here] y = CumSum(x, k)",
    "ReduceL1": "m = Sub(n, n) [here] y = ReduceL1(x, m)",
    "NonMaxSuppression": """s = Reshape(x, scores) [here] p = NonMaxSuppression(boxes, s, four)
        y = Cast <to = 1> (p)""",
    "RandomUniformLike": "[here] r = RandomUniformLike(x) y = Add(x, r)",
    "Multinomial": "[here] r = Multinomial(odds) f = Cast <to = 1> (r) y = Add(x, f)",
}
FROM_SHAPES = {
    "If": f"s = Size(x) c = Greater(s, three) y = If {BRANCHES} (c)",
    "Loop": f"k = Size(x) y = Loop {BODY % 'Less(i, three)'} (k, yes, x)",
    "Expand": "s = Shape(x) t = Concat <axis = 0> (s, s) y = Expand(x, t)",
    "Gather": "y = Gather(x, n)",
}
CONSTANTS = {
    "zero": np.float32(0),
    "three": np.int64(3),
    "four": np.int64([4]),
    "yes": np.True_,
    "scores": np.int64([1, 1, 4]),
    "boxes": (1, 4, 4),
    "odds": (1, 3),
}


def warnings_of(folder, nodes):
    graph = f"(float[4] x, int64[1] n) => (float[] y) {{ {nodes} }}"
    model = onnx.load(file := onnx_models.write(folder / "m.onnx", graph, opset=18, **CONSTANTS))
    model.graph.output[0].type.tensor_type.ClearField("shape")
    onnx.save(model, file)
    np.savez(folder / "in.npz", x=np.float32([1, 0, -2, 3]), n=[2])
    return load(Workload("m", OnnxModel(file, inputs=folder / "in.npz")), Stages(), False).case.warnings


@pytest.mark.parametrize("operator", FROM_VALUES)
def test_a_decision_from_values_names_its_node(tmp_path, operator):
    (warning,) = warnings_of(tmp_path, FROM_VALUES[operator])
    assert f'node "here" ({operator})' in warning


@pytest.mark.parametrize("operator", FROM_SHAPES)
def test_a_decision_from_shapes_and_constants_assumes_nothing(tmp_path, operator):
    assert warnings_of(tmp_path, FROM_SHAPES[operator]) == ()


@pytest.mark.parametrize("chances", ["x", "odds"])
def test_numbers_that_a_definition_draws_are_recorded(tmp_path, chances):
    (warning,) = warnings_of(tmp_path, f"h = Sigmoid({chances}) y = Bernoulli(h)")
    assert "Bernoulli" in warning and "the same numbers" in warning
