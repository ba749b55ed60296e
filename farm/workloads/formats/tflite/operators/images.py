"""Pooling and resizing, and the windows that convolutions share with pools."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from farm.workloads.formats.tflite.graph import Value
from farm.workloads.formats.tflite.layer import Layer, Rule, Scales, Stored

_JUST_UNDER_ONE = np.asarray(1 - 2.0**-20, np.float32)


def steps_of(layer: Layer, rank: int) -> tuple[list[int], list[int]]:
    """Return the strides and the dilations."""
    axes = "DHW"[-rank:]
    return [layer.option(f"stride{n}") for n in axes], [layer.option(f"dilation{n}Factor", 1) for n in axes]


def window(layer: Layer, taps: Sequence[Any]) -> dict[str, Any]:
    """Return ONNX's attributes for a window over the layer's first input."""
    strides, dilations = steps_of(layer, len(taps))
    found = {"kernel_shape": list(taps), "strides": strides}
    found |= {"dilations": dilations} if max(dilations) > 1 else {}
    if layer.option("padding") == schema.Padding.VALID:
        return found
    totals = []
    for size, count, stride, dilation in zip(layer.raw().sizes[1:-1], taps, strides, dilations, strict=True):
        if size is None and stride > 1:
            return {**found, "auto_pad": "SAME_UPPER"}
        totals.append(max((count - 1) * dilation - ((size or 1) - 1) % stride, 0))
    return {**found, "pads": [total // 2 for total in totals] + [total - total // 2 for total in totals]}


def channels_first(stored: Stored) -> Stored:
    rank = stored.value.rank
    return stored.permute(0, rank - 1, *range(1, rank - 1))


def _pooled(layer: Layer, kind: str, x: Value) -> Value:
    taps = (layer.option("filterHeight"), layer.option("filterWidth"))
    settings = window(layer, taps)
    is_whole = taps == x.sizes[2:] and not any(settings.get("pads", ()))
    return x.op("GlobalAveragePool") if is_whole and kind == "AveragePool" else x.op(kind, **settings)


def _max_pool(layer: Layer) -> Value:
    return layer.finished(_pooled(layer, "MaxPool", channels_first(layer.stored()).real())).move(1, -1)


def _average_pool(layer: Layer) -> Value:
    x, output = channels_first(layer.stored()), layer.outputs[0]
    if output.scales is None:
        return layer.finished(_pooled(layer, "AveragePool", x.real())).move(1, -1)
    # LiteRT averages the stored integers, and rounds a half away from zero. This scale does the same.
    steps = Stored(x.value, Scales(np.ones((), np.float32), np.zeros((), int))).real()
    means = Scales(_JUST_UNDER_ONE, np.zeros((), int)).rounded(
        _pooled(layer, "AveragePool", steps), output.dtype
    )
    if layer.option("fusedActivationFunction"):
        means = layer.finished(Stored(means, output.scales).real())
    return means.move(1, -1)


def _l2_pool(layer: Layer) -> Value:
    x = channels_first(layer.stored()).real()
    return layer.finished(_pooled(layer, "AveragePool", x * x).op("Sqrt")).move(1, -1)


def _resized(layer: Layer, x: Value, **mode: str) -> Value:
    halves = "half_pixel" if layer.option("halfPixelCenters") else "asymmetric"
    transform = "align_corners" if layer.option("alignCorners") else halves
    sizes = layer.sizes(1)
    shape = x.graph.vector([x.size(0), *sizes, x.size(3)])
    result = x.op("Resize", None, None, shape, coordinate_transformation_mode=transform, **mode)
    result.shape = (x.sizes[0], *(size if isinstance(size, int) else None for size in sizes), x.sizes[3])
    return result


def _bilinear(layer: Layer) -> Value:
    result = _resized(layer, layer.real(), mode="linear")
    # For integers, LiteRT has the weights in 10 bits, and multiplies their error by the pixel's place.
    return result.approximate(2.0**-7) if layer.outputs[0].scales else result


def _nearest(layer: Layer) -> Value:
    x, corners, halves = layer.raw(), layer.option("alignCorners"), layer.option("halfPixelCenters")
    pairs = [
        (length, size)
        for length, size in zip(x.sizes[1:3], layer.sizes(1), strict=True)
        if length is not None and isinstance(size, int)
    ]
    if len(pairs) < 2 or not (corners or any(size % length for length, size in pairs)):
        return _resized(layer, x, nearest_mode="round_prefer_ceil" if corners or halves else "floor")
    # An output can lie exactly between two pixels, and then LiteRT's own rounding in float32 decides.
    for axis, (length, size) in enumerate(pairs, 1):
        ends = int(corners and size > 1)
        ratio = np.float32(length - ends) / np.float32(size - ends)
        places = (np.arange(size, dtype=np.float32) + np.float32(0.5 * halves)) * ratio
        x = x.take(np.floor(places + 0.5 * corners).astype(np.int64).clip(0, length - 1), axis)
    return x


RULES: dict[str, Rule] = {
    "AVERAGE_POOL_2D": _average_pool,
    "L2_POOL_2D": _l2_pool,
    "MAX_POOL_2D": _max_pool,
    "RESIZE_BILINEAR": _bilinear,
    "RESIZE_NEAREST_NEIGHBOR": _nearest,
}
