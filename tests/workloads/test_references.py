"""The references are right, and their tolerances are tight enough to catch a real mistake."""

import numpy as np
import pytest
from onnx import numpy_helper

from farm.core.runs.workload import Conv2d, Matmul, Network
from farm.workloads import networks, onnx_runtime, operators, tensors, tolerance
from tests.compiler import onnx_models
from tests.compiler.running import error


def test_the_numpy_convolution_agrees_with_onnxruntime(tmp_path):
    conv = Conv2d("conv2d", 2, 6, 9, 13, 11, (3, 2), (2, 1), (1, 2), (1, 3), groups=3)
    image, weights = tensors.random_arrays(operators.operands(conv))
    graph = """(float[2, 6, 13, 11] x) => (float[?, ?, ?, ?] y) {
        y = Conv <strides = [2, 1], pads = [1, 2, 1, 2], dilations = [1, 3], group = 3> (x, w) }"""
    [wanted] = onnx_runtime.outputs(onnx_models.write(tmp_path / "m.onnx", graph, w=weights), {"x": image})
    assert error(operators.reference(conv, image, weights), wanted) < 1e-5


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_one_lost_term_of_a_long_sum_is_caught(dtype):
    matmul = Matmul(m=16, n=16, k=4096, dtype=dtype)
    a, b = tensors.random_arrays(operators.operands(matmul))
    lost = operators.reference(matmul, a[:, :-1], b[:-1])
    assert error(lost, operators.reference(matmul, a, b)) > 5 * tolerance.for_operator(dtype, matmul.k)


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v2"])
def test_a_mirrored_filter_in_any_layer_is_caught(tmp_path, name):
    network = Network(name, image_size=64)
    model = networks.model(network)
    inputs = {networks.INPUT: tensors.random_arrays([networks.image(network)])[0]}

    def scores():
        (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
        return onnx_runtime.outputs(tmp_path / "m.onnx", inputs)[0]

    right = scores()
    for weights in [tensor for tensor in model.graph.initializer if tensor.dims[2:] == [3, 3]][::5]:
        original = weights.raw_data
        weights.raw_data = np.flip(numpy_helper.to_array(weights), 3).tobytes()
        assert error(scores(), right) > tolerance.for_network("float16")
        weights.raw_data = original


@pytest.mark.parametrize(
    ("name", "millions"), [("resnet18", 11.7), ("resnet50", 25.6), ("mobilenet_v2", 3.5)]
)
def test_networks_have_their_published_sizes(name, millions):
    weights = networks.model(Network(name)).graph.initializer
    assert round(sum(np.prod(tensor.dims) for tensor in weights) / 1e6, 1) == millions
