import numpy as np
import onnx
import pytest

from farm import OnnxModel
from farm.core.errors import BuildFailed, Unsupported
from farm.core.runs.workload import Tensor
from farm.engines.build import build
from tests.compiler import onnx_models
from tests.compiler.running import expected, request, verified

DENSE = "(float[batch, 40] x) => (float[batch, 24] y) { h = MatMul(x, w) y = Relu(h) }"


def test_symbolic_shapes_integers_booleans_and_several_outputs(tmp_path):
    graph = """(int64[batch, length] ids, bool[batch, length, 1] keep) => (float[?, ?] y, int64[?, ?] twice) {
        e = Gather(table, ids) z = Where(keep, e, zero)
        shape = Shape <end = 1> (ids) flat = Concat <axis = 0> (shape, rest) y = Reshape(z, flat)
        twice = Add(ids, ids) }"""
    file = onnx_models.write(
        tmp_path / "m.onnx", graph, table=(5, 4), zero=np.float32(0), rest=np.int64([-1])
    )
    artifact = verified(OnnxModel(file, {"length": 50}))
    assert artifact.args == (Tensor((1, 50), "int64"), Tensor((1, 50, 1), "bool"))
    assert set(expected(artifact)[1].flat) == {0, 2, 4, 6, 8}


def test_an_old_opset_with_initialisers_listed_as_inputs(tmp_path):
    graph = """(float[1, 3, 8, 8] x, float[4, 3, 3, 3] w) => (float[1, 4, 8, 8] y) {
        p = Pad <pads = [0, 0, 1, 1, 0, 0, 1, 1]> (x) c = Conv(p, w) y = Clip <min = 0.0, max = 0.5> (c) }"""
    file = onnx_models.write(tmp_path / "m.onnx", graph, opset=7, ir_version=3, w=(4, 3, 3, 3))
    assert verified(OnnxModel(file)).args == (Tensor((1, 3, 8, 8)),)


def test_external_data_behind_a_symbolic_link(tmp_path):
    file = onnx_models.write(tmp_path / "m.onnx", DENSE, w=(40, 24))
    inline = expected(verified(OnnxModel(file)))
    onnx.save(onnx.load(file), file, save_as_external_data=True, location="weights")
    (tmp_path / "weights").symlink_to((tmp_path / "weights").rename(tmp_path / "blob"))
    np.testing.assert_array_equal(expected(verified(OnnxModel(file))), inline)


def test_given_inputs_set_the_shape_and_the_values(tmp_path):
    weights = np.ones((40, 24), "float32")
    file = onnx_models.write(tmp_path / "m.onnx", DENSE, w=weights)
    np.savez(tmp_path / "in.npz", x=np.full((3, 40), 0.5))
    [output] = expected(verified(OnnxModel(file, inputs=tmp_path / "in.npz")))
    np.testing.assert_array_equal(output, np.full((3, 24), 20))


def test_a_float16_model_stays_float16(tmp_path):
    weights = np.linspace(-1, 1, 40 * 24, dtype="float16").reshape(40, 24)
    artifact = verified(
        OnnxModel(onnx_models.write(tmp_path / "m.onnx", DENSE.replace("float", "float16"), w=weights))
    )
    assert {arg.dtype for kernel in artifact.kernels for arg in kernel.args} == {"float16"}


def test_a_model_that_only_reshapes(tmp_path):
    graph = "(float[2, 3, 4] x) => (float[2, 12] y) { y = Flatten(x) }"
    assert verified(OnnxModel(onnx_models.write(tmp_path / "m.onnx", graph))).weights == 0


def test_a_model_without_any_kernel(tmp_path):
    graph = "(float[2, 3] x) => (float[2, 3] y) { y = Identity(x) }"
    assert verified(OnnxModel(onnx_models.write(tmp_path / "m.onnx", graph))).kernels == ()


def test_a_root_gets_inputs_that_it_is_defined_for_but_given_ones_stay(tmp_path):
    file = onnx_models.write(tmp_path / "m.onnx", "(float[64] x) => (float[64] y) { y = Sqrt(x) }")
    assert verified(OnnxModel(file)).reference
    np.savez(tmp_path / "in.npz", x=np.full(64, -1.0))
    with pytest.raises(BuildFailed, match=r"reference \(onnxruntime\) gives NaN"):
        build(request(OnnxModel(file, inputs=tmp_path / "in.npz")))


def test_a_model_that_onnxruntime_refuses_is_unverified_with_the_reason(tmp_path):
    graph = "(float[8] x) => (float[8] y) { y = Relu(x) }"
    artifact = build(request(OnnxModel(onnx_models.write(tmp_path / "m.onnx", graph, opset=99))))
    (warning,) = artifact.warnings
    assert artifact.reference is None and "opset" in warning.lower() and "farm-onnx" not in warning


def test_an_operator_that_tvm_lacks_is_named(tmp_path):
    file = onnx_models.write(tmp_path / "m.onnx", "(float[3, 3] x) => (float y) { y = Det(x) }")
    with pytest.raises(Unsupported, match=r"cannot import the ONNX operator Det$"):
        build(request(OnnxModel(file)))


def test_an_operator_that_is_replaced_by_its_definition(tmp_path):
    graph = (
        "(float[1, 4, 3, 3] x) => (float[?, ?, ?, ?] y) { y = GroupNormalization <num_groups = 2> (x, s, s) }"
    )
    verified(OnnxModel(onnx_models.write(tmp_path / "m.onnx", graph, opset=21, ir_version=10, s=(4,))))


def test_inputs_that_the_model_rejects_are_reported(tmp_path):
    graph = "(int64[2] ids) => (float[2, 4] y) { y = Gather(table, ids) }"
    file = onnx_models.write(tmp_path / "m.onnx", graph, table=(5, 4))
    np.savez(tmp_path / "in.npz", ids=[1, 99])
    with pytest.raises(BuildFailed, match=r"cannot run the model on these inputs.*99"):
        build(request(OnnxModel(file, inputs=tmp_path / "in.npz")))
