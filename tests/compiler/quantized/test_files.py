"""Files that are quantised already verify, run in integers, and fail when the code is wrong."""

import numpy as np
import onnx
import pytest

from farm import OnnxModel, TfliteModel
from farm.core.errors import WrongResult
from farm.core.runs.stages import Stages
from farm.engines.build import build
from farm.measure.verify import verify
from farm.workloads import models as cases
from farm.workloads import onnx_runtime
from tests.compiler import onnx_models
from tests.compiler.quantized import models
from tests.compiler.running import expected, request, run
from tests.support import tflite_models

AVX2 = {"kind": "llvm", "mcpu": "haswell"}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def verified(path, target=AVX2, schedule="default"):
    artifact = build(
        request((TfliteModel if path.suffix == ".tflite" else OnnxModel)(path), schedule, target)
    )
    verify(run(artifact), expected(artifact), artifact.reference)
    return artifact


def integer_products(artifact):
    return sum(kernel.calls for kernel in artifact.kernels if "pmaddwd" in kernel.rule)


@pytest.mark.parametrize(
    ("make", "options", "products"),
    [
        (models.mixed, ("QDQ", "QInt8", "QInt8", True), 4),
        (models.mixed, ("QOperator", "QUInt8", "QInt8", True), 4),
        slow(models.convolutions, (), 4),
        slow(models.convolutions, ("QOperator", "QUInt8", "QUInt8", False), 8),
        slow(models.mixed, ("QDQ", "QUInt8", "QUInt8", True), 4),
        slow(models.products, ("QDQ", "QUInt8", "QInt8", True), 4),
        slow(models.products, ("QOperator", "QUInt8", "QInt8", True), 4),
    ],
)
def test_static(tmp_path, make, options, products):
    artifact = verified(models.static(make(tmp_path), *options))
    assert integer_products(artifact) >= products
    assert {kernel.concern for kernel in artifact.kernels} == {None}


@pytest.mark.parametrize(
    ("make", "options"),
    [(models.products, ()), slow(models.products, ("QUInt8", True)), slow(models.convolutions, ("QUInt8",))],
)
def test_dynamic(tmp_path, make, options):
    assert integer_products(verified(models.dynamic(make(tmp_path), *options))) >= 4


def test_tflite(tmp_path):
    artifact = verified(tflite_models.in_int8(tmp_path / "model.tflite"))
    assert integer_products(artifact) == 2
    assert len(np.unique(expected(artifact)[0])) > 20


@pytest.mark.parametrize(("weight", "by_winograd"), [(114, True), (-114, True), (115, False)])
def test_winograd_in_integers_is_exact_up_to_the_largest_sum_and_not_used_beyond(
    tmp_path, weight, by_winograd
):
    graph = "(uint8[1, 128, 30, 29] x) => (int32[1, 32, 28, 27] y) { y = ConvInteger(x, w) }"
    filters = np.random.default_rng(0).integers(-128, 128, (32, 128, 3, 3), np.int8)
    filters[0] = weight
    image = np.random.default_rng(1).choice(np.uint8([0, 255]), (1, 128, 30, 29))
    image[:, :, :9] = 255
    artifact = build(
        request(OnnxModel(onnx_models.write(tmp_path / "m.onnx", graph, w=filters)), target=AVX2)
    )
    assert any("winograd" in kernel.name for kernel in artifact.kernels) is by_winograd
    windows = np.lib.stride_tricks.sliding_window_view(image[0].astype(np.int64), (3, 3), (1, 2))
    assert np.array_equal(
        run(artifact, [image])[0][0], np.einsum("cyxij,ocij->oyx", windows, filters, optimize=True)
    )


def test_tensors_between_convolutions_are_bytes(tmp_path):
    artifact = verified(models.static(models.convolutions(tmp_path, channels=8, size=3)))
    results = [kernel.args[-1].dtype for kernel in artifact.kernels for _ in range(kernel.calls)]
    assert set(results[:-2]) <= {"uint8", "int16"}
    assert results[-2:] == ["float32"] * 2  # The output, and its transpose.


@pytest.mark.parametrize(
    "options",
    [
        {"rows": 1, "zeros": True},
        slow({"rows": 21}),
        slow({"rows": 3, "bits": 8, "n": 7}),
        slow({"rows": 5, "level": 4}),
    ],
    ids=str,
)
def test_weights_of_a_few_bits_stay_packed(tmp_path, options):
    artifact = verified(models.in_bits(tmp_path, **options))
    (product,) = (kernel for kernel in artifact.kernels if "in_bits" in kernel.name)
    assert product.rule.startswith("tiled sum")
    assert artifact.flops == 2 * options["rows"] * 72 * options.get("n", 100)
    assert max(product.args, key=lambda arg: np.prod(arg.shape) * (arg.shape[1] > 21)).dtype == "uint8"


def _next_zero_point(arrays):
    arrays["rb_zero_point"] += 1


def _swapped_scales(arrays):
    arrays["ra_scale"], arrays["rb_scale"] = arrays["rb_scale"], arrays["ra_scale"]


def _mirrored_filter(arrays):
    arrays["w1_quantized"] = arrays["w1_quantized"][..., ::-1]


@pytest.mark.parametrize("fault", [_next_zero_point, _swapped_scales, _mirrored_filter])
def test_the_allowance_for_rounding_still_catches_a_fault(tmp_path, fault):
    """The fault is in what dequantises, as it would be in a compiler, and the outputs are onnxruntime's."""
    path = models.static(models.convolutions(tmp_path, size=28))
    model = onnx.load(path)
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor).copy() for tensor in model.graph.initializer}
    fault(arrays)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(a, f"wrong_{name}") for name, a in arrays.items()
    )
    for node in model.graph.node:
        if node.op_type == "DequantizeLinear":
            node.input[:] = [f"wrong_{name}" if name in arrays else name for name in node.input]
    with cases.model_case(request(OnnxModel(path)).workload, Stages(), True, None) as case:
        outputs = onnx_runtime.outputs(model, {"x": case.inputs[0]})
    with pytest.raises(WrongResult, match="more than rounding explains"):
        verify(outputs, case.expected, case.reference)
