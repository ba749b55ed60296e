"""Convolutions and matrix products.

In a layer of dynamic range, the weights are integers and the input is float. LiteRT rounds that input to 8
bits in each call, by its own range, and so does the translation.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from farm.core.errors import Unsupported
from farm.workloads.formats.tflite import file
from farm.workloads.formats.tflite.graph import Size, Value
from farm.workloads.formats.tflite.layer import Layer, Rule, Scales, Stored
from farm.workloads.formats.tflite.operators.images import channels_first, steps_of, window
from farm.workloads.formats.tflite.operators.movement import padded
from farm.workloads.tensors import Array

ROUNDING_ERROR = 1 / 254
"""This is half a step of the coarser of LiteRT's two ways to round a float input."""
_TOP = 255
_C_SAME = 1
"""This is SAME in the C struct that MediaPipe's operator has for options."""


def _is_dynamic(x: Stored, weights: Stored) -> bool:
    return x.scales is None and (weights.scales is not None or weights.was_quantized)


def _input(x: Stored, weights: Stored) -> Value:
    return x.real().approximate(ROUNDING_ERROR) if _is_dynamic(x, weights) else x.real()


def _integers(x: Stored, weights: Stored) -> tuple[Value, Array] | None:
    """Return the constant weights of a layer of dynamic range, and their scales."""
    scales = weights.scales
    if x.scales or not scales or weights.value.known is None:
        return None
    return weights.value.like(weights.value.known.view(np.int8)), scales.scale


def _bias(layer: Layer, place: int, x: Stored, weights: Stored) -> Value | None:
    """An integer bias is in the units of the sums, whatever scales the file gives it."""
    bias = layer.optional(place)
    if bias is None or not (x.scales and weights.scales and bias.value.dtype.kind == "i"):
        return bias.real() if bias else None
    scale = np.asarray(x.scales.scale * weights.scales.scale)
    summed = Stored(bias.value, Scales(scale, np.zeros(scale.shape, int)))
    return summed.real() if bias.value.dtype == np.int32 else summed.folded()


def _convolved(layer: Layer, weights: Stored, is_depthwise: bool = False) -> Value:
    """`weights` are in ONNX's order."""
    x = channels_first(layer.stored())
    bias, (_, depth, *taps) = _bias(layer, 2, x, weights), weights.value.sizes
    channels = x.value.sizes[1] or file.numbers(layer.sources[0].shape)[-1]
    assert depth is not None
    settings = {**window(layer, taps), "group": channels // depth}
    if is_depthwise or not (integers := _integers(x, weights)):
        sums = _input(x, weights).op("Conv", weights.real(), bias, **settings)
    else:
        steps, scale, zero = _input(x, weights).ops("DynamicQuantizeLinear", count=3)
        sums = steps.op("ConvInteger", integers[0], zero, **settings).cast("float32")
        by_channel = [-1] + [1] * len(taps)
        sums = sums * (scale * integers[1].reshape(by_channel)) + (bias and bias.reshape(*by_channel))
    return layer.finished(sums).move(1, -1)


def _transposed(layer: Layer, x: Stored, weights: Stored, bias: Value | None, sizes: Sequence[Size]) -> Value:
    """`weights` are in ONNX's order, and `sizes` are those of the output's area."""
    strides, dilations = steps_of(layer, len(sizes))
    x, crops = channels_first(x), []
    for axis, (size, stride, dilation) in enumerate(zip(sizes, strides, dilations, strict=True), 2):
        span = (weights.value.size(axis) - 1) * dilation + 1
        before: Size = 0
        if layer.option("padding") == schema.Padding.SAME:
            total = (size - 1) // stride * stride + span - size
            before = (total.op("Max", 0) if isinstance(total, Value) else max(total, 0)) // 2
        crops += [before, (x.value.size(axis) - 1) * stride + span - before - size]
    settings: dict[str, Any] = {"strides": strides, "dilations": dilations}
    fixed = [crop for crop in crops if isinstance(crop, int)]
    if len(fixed) == len(crops) and all(-n < stride for n, stride in zip(fixed[1::2], strides, strict=True)):
        settings["pads"] = fixed[::2] + [max(after, 0) for after in fixed[1::2]]
        settings["output_padding"] = [max(-after, 0) for after in fixed[1::2]]
        sums = _input(x, weights).op("ConvTranspose", weights.real(), bias, **settings)
    else:
        whole = _input(x, weights).op("ConvTranspose", weights.real(), **settings)
        sums = padded(whole, [0, 0, 0, 0, *(0 - crop for crop in crops)])
        sums += bias and bias.reshape(-1, *[1] * len(sizes))
    return layer.finished(sums).move(1, -1)


def _area(layer: Layer) -> Sequence[Size]:
    """With an open batch the output's shape is computed, but the file still declares its area."""
    tensor, sizes = layer.outputs[0].tensor, layer.sizes(0)[1:-1]
    declared = file.numbers(tensor.shapeSignature)[1:-1]
    is_declared = layer.raw().known is None and declared and min(declared) > 0
    return declared if is_declared else sizes


def _transpose_conv(layer: Layer) -> Value:
    x, weights = layer.stored(2), layer.stored(1)
    order = (3, 0, 1, 2) if layer.kind == "TRANSPOSE_CONV" else (4, 3, 0, 1, 2)
    return _transposed(layer, x, weights.permute(*order), _bias(layer, 3, x, weights), _area(layer))


def _mediapipe_transpose_conv(layer: Layer) -> Value:
    padding, across, down = struct.unpack_from("<3i", bytes(layer.operator.customOptions))
    is_same, x, weights = padding == _C_SAME, layer.stored(), layer.stored(1).permute(3, 0, 1, 2)
    sizes = [
        x.value.size(axis) * stride + (0 if is_same else weights.value.size(axis + 1) - stride)
        for axis, stride in ((1, down), (2, across))
    ]
    options = schema.TransposeConvOptionsT(
        schema.Padding.SAME if is_same else schema.Padding.VALID, across, down
    )
    built_in = replace(layer, operator=schema.OperatorT(builtinOptions=options))
    return _transposed(built_in, x, weights, layer.real(2), sizes)


def _product(x: Stored, weights: Stored) -> Value:
    """In a layer of dynamic range, each row is rounded by its own range."""
    if weights.value.rank != 2 or not (integers := _integers(x, weights)):
        return _input(x, weights) @ weights.real()
    rows, (matrix, scales) = _input(x, weights), integers
    low, high = (rows.reduce(end, [-1], keep=True).op(end, 0) for end in ("Min", "Max"))
    scale = ((high - low) / _TOP).where(high > low, 1)
    zero = ((0 - low) / scale).op("Round")
    steps = (rows / scale + zero).op("QuantizeLinear", 1, np.zeros((), np.uint8))
    assert matrix.known is not None
    sums: Value = steps.op("MatMulInteger", matrix) - zero.cast("int32") * matrix.known.sum(0, np.int32)
    return sums.cast("float32") * scale * scales


def _fully_connected(layer: Layer) -> Value:
    if layer.option("weightsFormat"):
        raise Unsupported("its weights are shuffled for one kernel")
    x, weights = layer.stored(), layer.stored(1)
    bias, keeps = _bias(layer, 2, x, weights), layer.option("keepNumDims")
    outputs, depth = weights.value.all_sizes()
    is_matrix = x.value.rank == 2 and x.value.sizes[1] == depth
    rows = x if is_matrix or (keeps and not x.scales) else x.moved(lambda value: value.reshape(-1, depth))
    if not x.scales:
        return layer.finished(_product(rows, weights.permute(1, 0)) + bias)
    result = layer.finished(rows.real().op("Gemm", weights.real(), bias, transB=1))
    return result.reshape(*x.value.all_sizes()[:-1], outputs) if keeps and not is_matrix else result


def _batch_matmul(layer: Layer) -> Value:
    def operand(place: int, flag: str) -> Stored:
        stored = layer.stored(place)
        *outer, rows, columns = range(stored.value.rank)
        return stored.permute(*outer, columns, rows) if layer.option(flag) else stored

    return _product(operand(0, "adjX"), operand(1, "adjY"))


RULES: dict[str, Rule] = {
    "BATCH_MATMUL": _batch_matmul,
    "CONV_2D": lambda layer: _convolved(layer, channels_first(layer.stored(1))),
    "CONV_3D": lambda layer: _convolved(layer, layer.stored(1).permute(4, 3, 0, 1, 2)),
    "CONV_3D_TRANSPOSE": _transpose_conv,
    "Convolution2DTransposeBias": _mediapipe_transpose_conv,
    "DEPTHWISE_CONV_2D": lambda layer: _convolved(layer, layer.stored(1).permute(3, 0, 1, 2), True),
    "FULLY_CONNECTED": _fully_connected,
    "TRANSPOSE_CONV": _transpose_conv,
}
