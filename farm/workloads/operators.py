"""The built-in operators: their shapes, their results in NumPy, and their form in ONNX."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import helper, numpy_helper

from farm.core.errors import InputError, suggestion
from farm.core.runs.workload import Conv2d, Matmul, Tensor
from farm.workloads.tensors import Array

DTYPES = ("float32", "float16", "float64")


def check(operator: Matmul | Conv2d) -> None:
    if operator.dtype not in DTYPES:
        raise InputError(
            f'{operator.op} has no dtype "{operator.dtype}"; {suggestion(operator.dtype, DTYPES)}'
        )
    if isinstance(operator, Matmul):
        return
    if operator.in_channels % operator.groups or operator.out_channels % operator.groups:
        raise InputError(
            f"conv2d: in_channels and out_channels must be multiples of groups ({operator.groups})"
        )
    if min(output(operator).shape) < 1:
        raise InputError("conv2d: the kernel is larger than the padded image")
    plain = (operator.kernel, operator.stride, operator.dilation, operator.groups) == (
        (3, 3),
        (1, 1),
        (1, 1),
        1,
    )
    if operator.algorithm == "winograd" and not plain:
        raise InputError("conv2d: winograd needs kernel 3, stride 1, dilation 1 and groups 1")


def operands(operator: Matmul | Conv2d) -> tuple[Tensor, Tensor]:
    first: tuple[int, ...]
    second: tuple[int, ...]
    if isinstance(operator, Matmul):
        first = (operator.m, operator.k)
        second = (operator.n, operator.k) if operator.op == "dense" else (operator.k, operator.n)
    else:
        first = (operator.batch, operator.in_channels, operator.height, operator.width)
        second = (operator.out_channels, operator.in_channels // operator.groups, *operator.kernel)
    return Tensor(first, operator.dtype), Tensor(second, operator.dtype)


def output(operator: Matmul | Conv2d) -> Tensor:
    if isinstance(operator, Matmul):
        return Tensor((operator.m, operator.n), operator.dtype)
    axes = zip(
        (operator.height, operator.width),
        operator.kernel,
        operator.stride,
        operator.padding,
        operator.dilation,
        strict=True,
    )
    image = [(size + 2 * pad - gap * (kernel - 1) - 1) // step + 1 for size, kernel, step, pad, gap in axes]
    return Tensor((operator.batch, operator.out_channels, *image), operator.dtype)


def terms(operator: Matmul | Conv2d) -> int:
    """The products that are summed into each output element."""
    if isinstance(operator, Matmul):
        return operator.k
    return operator.in_channels // operator.groups * operator.kernel[0] * operator.kernel[1]


def reference(operator: Matmul | Conv2d, first: Array, second: Array) -> Array:
    first, second = first.astype(np.float64), second.astype(np.float64)
    if isinstance(operator, Matmul):
        result = first @ (second.T if operator.op == "dense" else second)
    else:
        result = _convolve(operator, first, second)
    return np.asarray(result, dtype=operator.dtype)


def as_onnx(operator: Matmul | Conv2d, second: Array) -> onnx.ModelProto:
    """A convolution's second operand is a weight of the model, and a product's is an input."""
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(operator.dtype))
    a, b, result = (
        helper.make_tensor_value_info(name, kind, tensor.shape)
        for name, tensor in zip("abc", (*operands(operator), output(operator)), strict=True)
    )
    if isinstance(operator, Matmul):
        node = helper.make_node("Gemm", ["a", "b"], ["c"], transB=int(operator.op == "dense"))
        graph = helper.make_graph([node], operator.op, [a, b], [result])
    else:
        window = {"strides": operator.stride, "pads": operator.padding * 2, "dilations": operator.dilation}
        node = helper.make_node(
            "Conv", ["a", "b"], ["c"], None, None, None, None, group=operator.groups, **window
        )
        graph = helper.make_graph([node], operator.op, [a], [result], [numpy_helper.from_array(second, "b")])
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def _convolve(conv: Conv2d, image: Array, weights: Array) -> Array:
    shape = batch, _, height, width = output(conv).shape
    padded = np.pad(image, [(0, 0), (0, 0), *[(pad, pad) for pad in conv.padding]])
    grouped = weights.reshape(conv.groups, -1, *weights.shape[1:])
    total = np.zeros((batch, conv.groups, grouped.shape[1], height * width))
    for y, x in np.ndindex(conv.kernel):
        shifted = padded[:, :, y * conv.dilation[0] :: conv.stride[0], x * conv.dilation[1] :: conv.stride[1]]
        pixels = shifted[:, :, :height, :width].reshape(batch, conv.groups, -1, height * width)
        total += np.ascontiguousarray(grouped[..., y, x]) @ pixels
    return total.reshape(shape)
