"""A fault in any one layer of a quantised model is caught, and a right layer passes."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from tvm import relax

from farm import OnnxModel, TfliteModel
from farm.core.errors import Unsupported, WrongResult
from farm.core.runs.stages import Stages
from farm.core.runs.workload import Compute
from farm.engines.build import build
from farm.measure.rounded_layers import verify_layer
from farm.measure.verify import verify
from farm.workloads import inner_outputs, onnx_runtime
from farm.workloads.formats.tflite.layer import Scales
from farm.workloads.models import model_case
from tests.compiler import onnx_models
from tests.compiler.quantized import models
from tests.compiler.running import expected, request, run
from tests.support import tflite_models
from tests.workloads.test_quantizing import CASES, ROWS

DEPTH = 50


def deep(folder):
    """Return a residual network of 50 layers: convolutions, additions, pools and one of only ten values."""
    lines, weights, last = [], {}, "x"
    for n in range(16):
        weights |= {f"{kind}{n}": models.weights(8, 8, 3, 3, seed=n + len(kind)) / 2 for kind in ("v", "ww")}
        lines += [
            f"c{n} = Conv<pads = [1, 1, 1, 1]>({last}, v{n})  r{n} = Relu(c{n})",
            f"d{n} = Conv<pads = [1, 1, 1, 1]>(r{n}, ww{n})  s{n} = Add(d{n}, {last})",
        ]
        last = f"s{n}"
    lines.append(f"p = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>({last})  t = Conv(p, last)")
    lines.append("y = Conv(t, head)")
    weights["head"] = models.weights(10, 10, 1, 1)
    graph = f"(float[1, 8, 8, 8] x) => (float[1, 10, 1, 1] y) {{ {' '.join(lines)} }}"
    return onnx_models.write(folder / "deep.onnx", graph, **weights, last=models.weights(10, 8, 4, 4))


def apart(path, compute=Compute.FLOAT32, skipped=0):
    with model_case(request(OnnxModel(path)).workload, Stages(), True, None, compute, skipped) as case:
        return case, onnx.load(case.model)


def outputs(model, case):
    return onnx_runtime.outputs(model, {v.name: case.inputs[n] for n, v in enumerate(model.graph.input)})


@pytest.fixture(scope="module")
def deep_apart(tmp_path_factory):
    return apart(deep(tmp_path_factory.mktemp("deep")), Compute.INT8)


def _changed(model, node, place, change):
    (tensor,) = (each for each in model.graph.initializer if each.name == node.input[place])
    array = onnx.numpy_helper.to_array(tensor)
    model.graph.initializer.append(onnx.numpy_helper.from_array(change(array).astype(array.dtype), "faulty"))
    node.input[place] = "faulty"


def _truncation(model, rounding, _):
    value, scale, _ = rounding.input
    steps = (("Div", [value, scale], "t1"), ("Floor", ["t1"], "t2"), ("Mul", ["t2", scale], "t3"))
    rounding.input[0] = "t3"
    model.graph.node.extend(onnx.helper.make_node(kind, given, [result]) for kind, given, result in steps)


def _next(zero):
    return zero + 1 if zero < 255 else zero - 1


FAULTS = {
    "truncation": _truncation,
    "zero point of the result": lambda model, rounding, _: _changed(model, rounding, 2, _next),
    "zero point of the input": lambda model, _, reading: _changed(model, reading, 2, _next),
    "scale of the result": lambda model, rounding, _: _changed(model, rounding, 1, lambda s: s * 1.01),
    "scale of the input": lambda model, _, reading: _changed(model, reading, 1, lambda s: s * 0.99),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_any_one_of_fifty_layers_is_caught_and_named(deep_apart, fault):
    case, right = deep_apart
    verify(unchanged := outputs(right, case), case.expected, case.reference)
    _, *layers = case.reference.rounded  # The first rounds the model's input.
    assert len(layers) == DEPTH
    for place in layers:
        model = onnx.ModelProto.FromString(right.SerializeToString())
        del model.graph.output[place + 1 :], model.graph.output[:place]
        makers = {node.output[0]: node for node in model.graph.node}
        reading = rounding = makers[model.graph.output[0].name]
        while reading.op_type != "DequantizeLinear":
            reading = makers[reading.input[0]]
        FAULTS[fault](model, rounding, reading)
        got = [*unchanged]
        (got[place],) = outputs(model, case)
        with pytest.raises(WrongResult) as caught:
            verify(got, case.expected, case.reference)
        assert str(caught.value).startswith(case.reference.labels[place])


def compiled_apart(path, compute="float32"):
    artifact = build(replace(request(OnnxModel(path), compute=compute), inner_from=0))
    verify(run(artifact), expected(artifact), artifact.reference)
    return artifact


@pytest.mark.parametrize(
    "make",
    [
        lambda folder: models.static(models.mixed(folder), "QOperator", "QUInt8"),
        lambda folder: models.dynamic(models.products(folder)),
    ],
    ids=["QOperator", "dynamic"],
)
def test_the_compilers_layers_pass(tmp_path, make):
    assert len(compiled_apart(make(tmp_path)).reference.rounded) >= 4


def test_a_compiler_that_truncates_is_caught(tmp_path, monkeypatch):
    monkeypatch.setattr(relax.op, "round", relax.op.floor)
    path = onnx_models.write(
        tmp_path / "m.onnx", f"{ROWS} {{ y = MatMul(x, w) }}", w=np.eye(16, dtype="f") / 7
    )
    with pytest.raises(WrongResult, match=r"rounds \d+ of 64 values the wrong way"):
        compiled_apart(path, "int8")


def test_the_layers_of_a_large_model_come_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(inner_outputs, "MOST_BYTES", 15_000)
    path, labels, more = models.static(models.convolutions(tmp_path)), [], True
    while more:
        case, model = apart(path, skipped=len(labels))
        verify(outputs(model, case), case.expected, case.reference)
        assert len(case.expected) <= 2
        labels += case.reference.labels
        more = case.reference.more
    assert sum("Conv" in label for label in labels) == 4


def test_layers_in_a_branch_are_cut_out_and_those_in_a_loop_are_not(tmp_path):
    def of(name):
        nodes, weights, _ = CASES[name]
        return apart(onnx_models.write(tmp_path / "m.onnx", f"{ROWS} {{ {nodes} }}", **weights), Compute.INT8)

    case, model = of("both branches")
    assert (case.reference.rounded, len(case.expected)) == ((0,), 2)
    verify(outputs(model, case), case.expected, case.reference)
    with pytest.raises(Unsupported, match="inside a loop"):
        of("a loop")


def test_a_translation_that_truncates_is_caught_against_litert(tmp_path, monkeypatch):
    workload = request(TfliteModel(tflite_models.in_int8(tmp_path / "m.tflite"))).workload
    with model_case(workload, Stages(), True, None, inner_from=0) as case:
        assert case.reference.rounded
    rounded = Scales.rounded
    monkeypatch.setattr(
        Scales, "rounded", lambda self, value, dtype: rounded(self, value - float(self.scale) / 2, dtype)
    )
    refusal = pytest.raises(WrongResult, match=r"differs from LiteRT by -0\.\d+ steps on average")
    with refusal, model_case(workload, Stages(), True, None, inner_from=0):
        pass


def test_a_tie_may_round_either_way_but_one_channel_of_many_may_not_be_off():
    want = np.random.default_rng(0).integers(0, 400, (64, 100)).astype("float32") / 2
    for rounded in (np.floor, np.ceil):
        assert verify_layer("it", rounded(want).astype("uint8"), want, 1e-3) == 0
    got = np.ceil(want).astype("uint8")
    got[63] += 1
    with pytest.raises(WrongResult, match="at 63 on axis 0"):
        verify_layer("it", got, want, 1e-3)
