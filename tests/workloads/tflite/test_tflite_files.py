"""What a TFLite file can hold beside its operators: signatures, open sizes, state, and faults."""

import numpy as np
import onnx
import pytest
import tvm
from ai_edge_litert.interpreter import Interpreter
from pydantic import TypeAdapter
from tvm import relax

import farm
from farm import TfliteModel
from farm.compiler import layout, rewrite
from farm.compiler.frontend.load import load
from farm.core.errors import InputError, Unsupported, WrongResult
from farm.core.runs.sizes import SizeRange
from farm.core.runs.stages import Stages
from farm.core.runs.workload import Compute, Definition, Workload
from farm.engines.build import build
from farm.measure.verify import verify
from farm.workloads import identity, models
from farm.workloads.check import check_workload
from farm.workloads.formats.tflite import operators
from farm.workloads.precision import noise
from tests.compiler.running import expected, request, run, verified
from tests.support import tflite_models
from tests.support.lab import write
from tests.support.tflite_writer import Writer
from tests.workloads.tflite.operator_cases import TANH


def case_of(model, compute=Compute.FLOAT32):
    return models.model_case(Workload("m", model), Stages(), True, None, compute)


def translated_outputs(case):
    outputs = noise.onnx_run(case.model)([*case.inputs.values()])
    verify(outputs, case.expected, case.reference)
    return outputs


def test_one_signature_is_run_and_named_and_a_key_chooses_another(tmp_path):
    file = tflite_models.two_signatures(tmp_path / "m.tflite")
    suite = write(tmp_path / "s.yaml", workloads={"m": {"tflite": str(file), "signature": "second"}})
    (chosen,) = farm.load_suite(suite).workloads
    assert chosen.parameters == {"signature": "second"}
    assert identity.digest(chosen) != identity.digest(Workload("m", TfliteModel(file)))
    for model, function in ((TfliteModel(file), np.abs), (chosen.definition, np.negative)):
        with case_of(model) as case:
            np.testing.assert_array_equal(translated_outputs(case)[0], function(case.inputs[0]))
            assert any('signature "first"' in each for each in case.warnings) == (not model.signature)
    with pytest.raises(InputError, match='no signature "secnd"; did you mean "second"'):
        check_workload(Workload("m", TfliteModel(file, signature="secnd")))


def test_a_plan_from_before_signatures_opens_and_keeps_its_digest(tmp_path):
    (file := tmp_path / "m.tflite").write_bytes(b"content")
    model = TypeAdapter(Definition).validate_python({"tflite": str(file), "shapes": {}, "inputs": None})
    assert identity.digest(Workload("m", model)) == "03299e679f3b2c1c8ef01ae274e84483"


def test_open_sizes_are_asked_for_and_taken(tmp_path):
    file = tflite_models.open_area(tmp_path / "m.tflite")
    with pytest.raises(InputError, match="leaves the size of image_1, image_2 open"):
        check_workload(Workload("m", TfliteModel(file)))
    for shapes in ({"image_1": 7, "image_2": 10, "batch": 2}, {"image": (2, 7, 10, 3)}):
        with case_of(TfliteModel(file, shapes)) as case:
            assert translated_outputs(case)[0].shape == (2, 4, 5, 4)


def test_variables_become_inputs_and_outputs_that_carry_a_stream_as_litert_does(tmp_path):
    file = tflite_models.running_sum(tmp_path / "m.tflite")
    interpreter, read = Interpreter(str(file)), TfliteModel(file).read(Stages())
    interpreter.allocate_tensors()
    state = read.initial["total"]
    assert [each.name for each in read.model.graph.output][1:] == ["total_next"]
    for step in range(3):
        x = np.full((1, 4), step + 1, np.float32)
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
        interpreter.invoke()
        y, state = read.outputs([x, state])
        np.testing.assert_array_equal(y, interpreter.get_tensor(interpreter.get_output_details()[0]["index"]))
    with case_of(TfliteModel(file)) as case:
        translated_outputs(case)


def test_an_int8_average_rounds_as_litert_does(tmp_path):
    w = Writer("int8")
    x = w.given(np.int8([[1, 2, -2], [2, 2, -2], [2, 3, -3], [2, 3, -3]]).reshape(1, 2, 2, 3), (0.1, 7))
    result = w.op(
        "AVERAGE_POOL_2D", [x], None, "Pool2D", padding=1, strideW=2, strideH=2, filterWidth=2, filterHeight=2
    )
    file = w.write(tmp_path / "m.tflite", result)
    assert run(verified(TfliteModel(file, inputs=file.with_suffix(".npz"))))[0].ravel().tolist() == [2, 3, -3]


def test_int8_data_moves_as_int8_under_the_file_s_names(tmp_path):
    w = Writer("int8")
    x = w.op("PAD", [w.input(1, 4, 4, 2), w.constant([[0, 0], [1, 1], [1, 1], [0, 0]])])
    x = w.op(
        "TRANSPOSE",
        [w.op("SLICE", [x, w.constant([0, 1, 0, 0]), w.constant([1, 4, 5, 2])]), w.constant([0, 2, 1, 3])],
    )
    x = w.op("RESIZE_NEAREST_NEIGHBOR", [x, w.constant([10, 8])], None, "ResizeNearestNeighbor")
    graph = TfliteModel(w.write(tmp_path / "m.tflite", x)).read(Stages()).model.graph
    assert [node.op_type for node in graph.node] == ["Pad", "Slice", "Transpose", "Resize"]
    names = [w.graph.tensors[each.outputs[0]].name.decode() for each in w.graph.operators]
    assert [node.output[0] for node in graph.node] == names


def test_a_fault_in_the_translation_does_not_widen_its_own_limits(tmp_path, monkeypatch):
    file = tflite_models.in_int8(tmp_path / "m.tflite")
    monkeypatch.setitem(operators.RULES, "ADD", operators.RULES["SUB"])
    with case_of(TfliteModel(file)) as case, pytest.raises(WrongResult):
        translated_outputs(case)


def test_a_float_file_is_quantised_and_then_checked_against_its_own_graph(tmp_path):
    with case_of(TfliteModel(tflite_models.convolution(tmp_path / "m.tflite")), Compute.INT8) as case:
        assert "QuantizeLinear" in {node.op_type for node in onnx.load(case.model).graph.node}
        assert (case.reference.source, case.original) == ("onnxruntime", None)


def test_a_bias_with_the_axis_of_its_weights_is_corrected(tmp_path):
    w = Writer("int8")
    x, weights = w.input(1, 5, 5, 4), w.weights(1, 3, 3, 4, axis=3)
    inputs = [x, weights, bias := w.bias(x, weights, 4)]
    w.graph.tensors[bias].quantization.quantizedDimension = 3
    result = w.op(
        "DEPTHWISE_CONV_2D", inputs, w.result(2), "DepthwiseConv2D", strideW=1, strideH=1, depthMultiplier=1
    )
    w.graph.tensors[result].shape = [1, 5, 5, 4]
    with case_of(TfliteModel(w.write(tmp_path / "m.tflite", result, with_shapes=False))) as case:
        translated_outputs(case)
        assert "a corrected copy was run" in case.warnings[0]


def test_an_operator_without_a_translation_is_named_and_left_to_litert(tmp_path):
    model = TfliteModel(tflite_models.untranslatable(tmp_path / "m.tflite"))
    with pytest.raises(
        Unsupported, match=r"into ONNX: node 0 \(LSH_PROJECTION\): the farm has no translation"
    ):
        build(request(model))
    with case_of(model) as case:
        assert case.original.read_bytes() == model.file.read_bytes() and case.reference.source == "LiteRT"


def test_a_cut_file_is_called_damaged(tmp_path):
    content = tflite_models.convolution(file := tmp_path / "m.tflite").read_bytes()
    for length in (9, 60, len(content) - 40):
        file.write_bytes(content[:length])
        with pytest.raises(InputError, match="is damaged"):
            TfliteModel(file).check()


def test_onnxruntime_gets_a_small_probability_right(tmp_path):
    w = Writer()
    result = w.op("RESHAPE", [w.op("LOGISTIC", [w.input(2, 32, low=-20, high=-14)]), w.constant([64])])
    file = w.write(tmp_path / "m.tflite", result)
    with case_of(TfliteModel(file, inputs=file.with_suffix(".npz"))) as case:
        np.testing.assert_allclose(translated_outputs(case)[0], case.expected[0], 1e-5)


@pytest.mark.parametrize(("offset", "magnifies"), [(1, False), (2000, True)])
def test_only_a_float_model_that_magnifies_its_roundings_is_allowed_for_them(tmp_path, offset, magnifies):
    w = Writer()
    result = w.op(
        "SUB", [w.input(300, low=offset, high=offset + 1), w.constant(offset, "float32")], None, "Sub"
    )
    file = w.write(tmp_path / "m.tflite", result)
    with case_of(TfliteModel(file, inputs=file.with_suffix(".npz"))) as case:
        assert bool(case.reference.noise) == magnifies
        with pytest.raises(WrongResult):
            verify([case.expected[0] + np.float32(0.01)], case.expected, case.reference)


def residual_layers(path):
    w = Writer()
    x = w.input(1, 9, 8, 3)
    for depth in (3, 8, 8):
        padded = w.op("PAD", [x, w.constant([[0, 0], [2, 0], [0, 2], [0, 0]])])
        inputs = [padded, w.floats(8, 3, 3, depth), w.floats(8)]
        y = w.op("TANH", [w.op("CONV_2D", inputs, None, "Conv2D", padding=1, strideW=1, strideH=1)])
        x = y if depth == 3 else w.op("ADD", [x, y], None, "Add")
    return TfliteModel(w.write(path, w.op("CONCATENATION", [x, y], None, "Concatenation", axis=-1)))


def test_a_cpu_turns_no_image_and_pads_the_input_by_rows(tmp_path):
    kernels = verified(residual_layers(tmp_path / "m.tflite")).kernels
    assert not any("transpose" in kernel.name for kernel in kernels)
    assert [kernel.rule for kernel in kernels].count("row copies") == 1


def test_channels_stay_first_between_convolutions_where_they_are_computed_so(tmp_path):
    program = load(Workload("m", residual_layers(tmp_path / "m.tflite")), Stages())
    mod = rewrite.apply(program.mod, layout.channels_first)
    assert mod.script().count("R.permute_dims") == 2
    machine = relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu())
    got = machine["main"](tvm.runtime.tensor(program.case.inputs[0])).numpy()
    verify([got], program.case.expected, program.case.reference)


def test_an_lstm_that_clips_its_cell_is_one_kernel_in_each_direction(tmp_path):
    w = Writer()
    inputs = [w.input(6, 2, 5)]
    for _ in range(2):
        weights = [w.floats(4, depth, reach=2) for depth in (5, 4) for _ in range(4)]
        inputs += [*weights, -1, -1, -1, *(w.floats(4) for _ in range(4)), -1, -1]
    inputs += [*(w.tensor((2, 4), isVariable=True) for _ in range(4)), *[-1] * 9]
    options = {"fusedActivationFunction": TANH, "cellClip": 0.4, "mergeOutputs": True, "timeMajor": True}
    result = w.op("BIDIRECTIONAL_SEQUENCE_LSTM", inputs, None, "BidirectionalSequenceLSTM", **options)
    artifact = verified(TfliteModel(w.write(tmp_path / "m.tflite", result)))
    assert sum(kernel.calls for kernel in artifact.kernels if kernel.rule == "fused recurrence") == 2
    assert 0.3 < np.abs(expected(artifact)[0]).max() < np.tanh(0.4)


def test_an_int8_file_is_multiplied_in_integers_at_every_size_of_a_range(tmp_path):
    w = Writer("int8")
    x = w.input(1, 6, 6, 8, name="x", shapeSignature=[-1, -1, 6, 8])
    inputs = [x, weights := w.weights(16, 3, 3, 8, axis=0), w.bias(x, weights, 16)]
    x = w.op("CONV_2D", inputs, w.result(4), "Conv2D", strideW=1, strideH=1)
    x = w.op("FULLY_CONNECTED", [x, w.weights(9, 16), -1], w.result(8), "FullyConnected", keepNumDims=True)
    model = TfliteModel(w.write(tmp_path / "m.tflite", x), {"x_1": SizeRange(2, 20)})
    artifact = build(request(model, target={"kind": "llvm", "mcpu": "haswell"}))
    assert sum("pmaddwd" in kernel.rule for kernel in artifact.kernels) == 2
    for height in (2, 13):
        image = w.random.integers(-128, 128, (1, height, 6, 8), np.int8)
        (got,), (want,) = run(artifact, [image]), model.run(model.file.read_bytes(), [image])
        assert np.abs(got.astype(int) - want).max() <= 1
