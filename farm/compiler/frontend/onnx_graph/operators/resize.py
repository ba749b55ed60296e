"""Resize, one axis at a time. Which inputs each output mixes, and by how much, is worked out in NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from farm.compiler import interpolation
from farm.compiler.frontend.onnx_graph.operators import open_resize
from farm.compiler.frontend.onnx_graph.values import Node, Refused, Rule, Value
from farm.workloads.tensors import Array

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _resize(node: Node) -> Value:
    x: Value = node.inputs[0]
    dtype, axes = x.dtype, [axis % x.rank for axis in node.get("axes") or range(x.rank)]
    is_nearest, is_old = node.get("mode", "nearest") == "nearest", node.opset < 11
    transform = node.get("coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel")
    crops = transform == "tf_crop_and_resize"
    regions = np.reshape(node.setting("roi", 1) if crops else [0] * len(axes) + [1] * len(axes), (2, -1)).T
    x = x if is_nearest or x.is_float else x.cast("float32")
    if not crops and not node.get("antialias") and open_resize.is_needed(node):
        return open_resize.resize(node, x, axes, transform).cast(dtype)
    outside = np.zeros([1] * x.rank, bool)
    # The last axis first: it is the slowest to gather along, and the tensor is usually still small.
    for axis, (size, scale), region in sorted(
        zip(axes, _sizes(node, axes), regions, strict=True), reverse=True
    ):
        length = x.shape[axis]
        if size == length and scale == 1 and not crops:
            continue
        places = _places(transform, length, size, scale, region)
        if is_nearest:
            rounding = node.get(
                "nearest_mode", ("floor" if scale > 1 else "ceil") if is_old else "round_prefer_floor"
            )
            x = x.take(_ROUNDINGS[rounding](places).clip(0, length - 1), axis)
        else:
            indices, weights = _taps(node, places, length, scale)
            tables = (x.like(each).expr for each in (indices.astype("int32"), weights.astype(x.dtype)))
            x = x.graph.emit(interpolation.along(x.expr, axis, *tables))
        if crops:
            outside = outside | ((places < 0) | (places > length - 1)).reshape(-1, *[1] * (x.rank - 1 - axis))
    if outside.any():
        x = x.where(~outside, node.get("extrapolation_value", 0.0))
    return (x.op("Round") if node.get("antialias") and x.dtype != dtype else x).cast(dtype)


def _sizes(node: Node, axes: list[int]) -> list[tuple[int, np.float32]]:
    """With their scales, in float32 as onnxruntime has them."""
    lengths = np.array([node.inputs[0].shape[axis] for axis in axes], np.float32)
    if not (sizes := node.setting("sizes", 3)):
        scales = np.array(node.setting("scales", 1 if node.opset < 11 else 2), np.float32)
        return list(zip(map(int, lengths * scales), scales, strict=True))
    scales, policy = np.array(sizes, np.float32) / lengths, node.get("keep_aspect_ratio_policy", "stretch")
    if policy != "stretch":
        scales[:] = scales.min() if policy == "not_larger" else scales.max()
        sizes = [math.floor(size + 0.5) for size in lengths * scales]
    return list(zip(sizes, scales, strict=True))


def _places(transform: str, length: int, size: int, scale: np.float32, region: Array) -> Array:
    """Where each output lies among the inputs."""
    index = np.arange(size, dtype=np.float32)
    centred = (index + 0.5) / scale - 0.5
    start, end = region.astype(np.float32) * (length - 1)
    match transform:
        case "half_pixel":
            return centred
        case "pytorch_half_pixel":
            return centred * (size > 1)
        case "half_pixel_symmetric":
            return centred + length / 2 * (1 - size / (scale * length))
        case "asymmetric":
            return index / scale
        case "tf_half_pixel_for_nn":
            return (index + 0.5) / scale
        case "align_corners":
            return index * (length - 1) / max(size - 1, 1)
        case "tf_crop_and_resize":
            return start + index * (end - start) / (size - 1) if size > 1 else index + (start + end) / 2
    raise Refused(f'its coordinate_transformation_mode "{transform}" is unknown')


def _taps(node: Node, places: Array, length: int, scale: np.float32) -> tuple[Array, Array]:
    """Indices and weights, by tap and output."""
    is_cubic, squeeze = node.get("mode") == "cubic", min(float(scale), 1) if node.get("antialias") else 1
    reach = math.ceil((2 if is_cubic else 1) / squeeze)
    indices = np.floor(places).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    far = np.abs(indices - places) * squeeze
    weights = (1 - far).clip(0)
    if is_cubic:
        a = node.get("cubic_coeff_a", -0.75)
        near = ((a + 2) * far - (a + 3)) * far**2 + 1
        weights = np.select([far <= 1, far < 2], [near, a * (far - 1) * (far - 2) ** 2])
    if node.get("exclude_outside"):
        weights *= (indices >= 0) & (indices < length)
    total = weights.sum(axis=0)
    return indices.clip(0, length - 1), weights / np.where(total, total, 1)


RULES: dict[str, Rule] = {"Resize": _resize, "Upsample": _resize}
