"""Resize where a size or a scale is open. The device works out which inputs each output mixes."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from farm.compiler import interpolation, sizes
from farm.compiler.frontend.onnx_graph.values import Node, Refused, Value, counting
from farm.compiler.sizes import Size

_LARGEST_DENOMINATOR = 64
"""A product with such a scale is exact in float32, so the new size follows from the old in integers."""


def is_needed(node: Node) -> bool:
    if node.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        return False
    settings = node.inputs[1:] if node.opset < 11 else node.inputs[2:]
    return sizes.is_open(*node.inputs[0].shape) or any(each and each.known is None for each in settings)


def resize(node: Node, x: Value, axes: Sequence[int], transform: str) -> Value:
    wanted = {axis: _size_and_scale(node, x.shape[axis], place) for place, axis in enumerate(axes)}
    for axis in sorted(axes, reverse=True):
        (size, scale), length = wanted[axis], x.shape[axis]
        if size == length:
            continue
        places = _places(transform, length, size, scale)
        if node.get("mode", "nearest") == "nearest":
            x = x.take(_nearest(node, places, scale).cast("int64").op("Clip", 0, length - 1), axis)
        else:
            node.graph.require(length - sizes.smaller(size, 1), "its input is empty")
            indices, weights = _taps(node, places, length)
            x = x.graph.emit(interpolation.along(x.expr, axis, indices.expr, weights.cast(x.dtype).expr))
    return x


def _size_and_scale(node: Node, length: Size, place: int) -> tuple[Size, Value]:
    """The scale is in float32, as onnxruntime has it."""
    one = node.inputs[0].like(np.ones(1, np.float32))
    if (given := node.operands(4)[3]) and given.size:
        size = node.graph.sizes_in(given)[place]
        return size, one * size / length
    given = node.operands(3)[1 if node.opset < 11 else 2] or one.like(
        np.array(node.get("scales"), np.float32)
    )
    scale = given.take([place])
    if (
        scale.known is not None
        and (exact := Fraction(scale.known.item())).denominator <= _LARGEST_DENOMINATOR
    ):
        return length * exact.numerator // exact.denominator, scale
    return node.graph.count_in(scale * length), scale


def _places(transform: str, length: Size, size: Size, scale: Value) -> Value:
    """Return where each output lies among the inputs."""
    index = counting(scale.graph, size).cast("float32")
    centred = (index + 0.5) / scale - 0.5
    match transform:
        case "half_pixel":
            return centred
        case "pytorch_half_pixel":
            return centred * sizes.is_less(1, size)
        case "half_pixel_symmetric":
            return centred + (scale.like(1) - scale.like(size) / (scale * length)) * length / 2
        case "asymmetric":
            return index / scale
        case "tf_half_pixel_for_nn":
            return (index + 0.5) / scale
        case "align_corners":
            return index * (length - 1) / sizes.larger(size - 1, 1)
    raise Refused(f'its coordinate_transformation_mode "{transform}" is unknown')


def _nearest(node: Node, places: Value, scale: Value) -> Value:
    if node.opset < 11:
        return places.op("Floor").where(scale > 1, places.op("Ceil"))
    rounding = node.get("nearest_mode", "round_prefer_floor")
    if rounding in ("floor", "ceil"):
        return places.op(rounding.title())
    return (places - 0.5).op("Ceil") if rounding == "round_prefer_floor" else (places + 0.5).op("Floor")


def _taps(node: Node, places: Value, length: Size) -> tuple[Value, Value]:
    """Return indices and weights, by tap and output."""
    reach = 2 if node.get("mode") == "cubic" else 1
    indices = places.op("Floor") + np.arange(1 - reach, reach + 1, dtype=np.float32)[:, None]
    far = (indices - places).op("Abs")
    weights = far.like(1) - far
    if reach == 2:
        a = node.get("cubic_coeff_a", -0.75)
        near = (far * (a + 2) - (a + 3)) * far * far + 1
        weights = ((far - 1) * a * (far - 2) * (far - 2)).where(far > 1, near)
    inside = indices.op("Clip", 0, length - 1)
    if node.get("exclude_outside"):
        weights = weights.where(inside.equals(indices), 0)
        weights = weights / weights.reduce("Sum", [0])
    return inside.cast("int32"), weights
