"""The operators of StableHLO that PyTorch's converter leaves in a file, and that LiteRT has kernels for."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from farm.core.errors import Unsupported
from farm.workloads.formats.tflite import file
from farm.workloads.formats.tflite.graph import Size, Value, concat
from farm.workloads.formats.tflite.layer import Layer, Rule
from farm.workloads.formats.tflite.operators.movement import padded

_COMBINATIONS = {
    **dict.fromkeys(("ADD", "STABLEHLO_ADD"), ("Add", "Sum")),
    **dict.fromkeys(("MUL", "STABLEHLO_MULTIPLY"), ("Mul", "Prod")),
    **dict.fromkeys(("MAXIMUM", "STABLEHLO_MAXIMUM"), ("Max", "Max")),
    **dict.fromkeys(("MINIMUM", "STABLEHLO_MINIMUM"), ("Min", "Min")),
}
"""Each has ONNX's operator for two values, and its reduction."""


def _listed(layer: Layer, name: str) -> list[int]:
    return file.numbers(layer.option(name, None))


def _combination(layer: Layer, name: str) -> tuple[str, str] | None:
    """Return how the graph that this option names combines two values, or None if it takes the second."""
    body = layer.model.subgraphs[layer.option(name)]
    kinds = [file.kind_of(layer.model, operator) for operator in body.operators]
    if not kinds and body.outputs == body.inputs[1:]:
        return None
    if len(kinds) != 1 or kinds[0] not in _COMBINATIONS:
        raise Unsupported("it combines values otherwise than by a sum, a product, a maximum or a minimum")
    return _COMBINATIONS[kinds[0]]


def _spread(x: Value, gaps: Sequence[int], fill: Value) -> Value:
    """Put this many of `fill` between the neighbours along each axis."""
    for axis, gap in enumerate(gaps):
        if gap:
            sizes, widths = x.all_sizes(), [0] * (2 * x.rank + 2)
            sizes[axis], widths[2 * axis + 3] = sizes[axis] * (gap + 1), gap
            x = padded(x.unsqueeze(axis + 1), widths, fill).reshape(*sizes).slice({axis: (0, -gap, 1)})
    return x


def _pad(layer: Layer) -> Value:
    fill, edges = layer.raw(1).reshape(), (_listed(layer, f"edgePadding{side}") for side in ("Low", "High"))
    widths = [width for pair in zip(*edges, strict=True) for width in pair]
    return padded(_spread(layer.raw(), _listed(layer, "interiorPadding"), fill), widths, fill)


def _dilate(layer: Layer) -> Value:
    return _spread(layer.raw(), [factor - 1 for factor in layer.numbers(1)], layer.raw(2).reshape())


def _reduce_window(layer: Layer) -> Value:
    x, start, ones = layer.raw(), layer.raw(1).reshape(), [1] * layer.raw().rank
    if layer.stored().scales or not (combination := _combination(layer, "bodySubgraphIndex")):
        raise Unsupported("it is quantised, or does not combine its values")
    x = _spread(x, [factor - 1 for factor in _listed(layer, "baseDilations") or ones], start)
    x = padded(x, _listed(layer, "padding"), start)
    names = ("windowDimensions", "windowStrides", "windowDilations")
    for axis, (taps, stride, dilation) in enumerate(
        zip(*(_listed(layer, n) or ones for n in names), strict=True)
    ):
        if (taps, stride) != (1, 1):
            count = (x.size(axis) - (taps - 1) * dilation - 1) // stride + 1
            places = (x.graph.counting(count) * stride).unsqueeze(1) + np.arange(taps) * dilation
            x = x.take(places, axis).reduce(combination[1], [axis + 1])
    return x.op(combination[0], start)


def _starts(layer: Layer) -> Value:
    """Return the indices, with each one's coordinates along the last axis."""
    indices, axis = layer.raw(1).cast("int64"), layer.option("indexVectorDim")
    return indices.unsqueeze(axis) if axis == indices.rank else indices.move(axis, -1)


def _coordinates(starts: dict[int, Value], window: dict[int, Size], x: Value) -> list[Value]:
    """Return, for each axis of `x`, the places of all windows' elements, by window and then within it."""
    found = []
    for axis in range(x.rank):
        place = x.graph.constant(np.zeros((), np.int64))
        if axis in starts:
            place = starts[axis].unsqueeze(*range(starts[axis].rank, starts[axis].rank + len(window)))
        if axis in window:
            place += x.graph.counting(window[axis]).unsqueeze(
                *range(1, len(window) - list(window).index(axis))
            )
        found.append(place)
    return found


def _flat(places: Sequence[Value], x: Value) -> Value:
    flat = places[0]
    for axis, place in enumerate(places[1:], 1):
        flat = flat * x.graph.vector([x.size(axis)]).reshape() + place
    return flat


def _order(rank: int, in_window: Sequence[int]) -> list[int]:
    return [*(axis for axis in range(rank) if axis not in in_window), *in_window]


def _gather(layer: Layer) -> Value:
    x, indices, lengths = layer.raw(), _starts(layer), _listed(layer, "sliceSizes")
    starts = {
        axis: indices.take(n, -1).op("Clip", 0, x.graph.vector([x.size(axis) - lengths[axis]]).reshape())
        for n, axis in enumerate(_listed(layer, "startIndexMap"))
    }
    collapsed = _listed(layer, "collapsedSliceDims")
    window: dict[int, Size] = {axis: size for axis, size in enumerate(lengths) if axis not in collapsed}
    found = x.reshape(-1).take(_flat(_coordinates(starts, window, x), x))
    return found.permute(*np.argsort(_order(found.rank, _listed(layer, "offsetDims"))).tolist())


def _scatter(layer: Layer) -> Value:
    """An update that lies outside the tensor goes to a spare element."""
    x, indices, updates, in_window = (
        layer.raw(),
        _starts(layer),
        layer.raw(2),
        _listed(layer, "updateWindowDims"),
    )
    starts = {axis: indices.take(n, -1) for n, axis in enumerate(_listed(layer, "scatterDimsToOperandDims"))}
    axes = [axis for axis in range(x.rank) if axis not in _listed(layer, "insertedWindowDims")]
    places = _coordinates(starts, dict(zip(axes, map(updates.size, in_window), strict=True)), x)
    flat, whole = _flat(places, x), x.reshape(-1)
    for axis in starts:
        is_inside = (places[axis] > -1).op("And", places[axis] < x.graph.vector([x.size(axis)]).reshape())
        flat = flat.where(is_inside, x.graph.vector([whole.size(0)]).reshape())
    combination = _combination(layer, "updateComputationSubgraphIndex")
    changed = concat([whole, whole.like(np.zeros(1, x.dtype))], 0).op(
        "ScatterElements",
        flat.reshape(-1),
        updates.permute(*_order(updates.rank, in_window)).reshape(-1),
        reduction=combination[0].lower() if combination else "none",
    )
    return changed.slice({0: (0, -1, 1)}).reshape(*x.all_sizes())


def _and(layer: Layer) -> Value:
    return layer.raw().op("And" if layer.raw().dtype == bool else "BitwiseAnd", layer.raw(1))


RULES: dict[str, Rule] = {
    "DILATE": _dilate,
    "STABLEHLO_AND": _and,
    "STABLEHLO_GATHER": _gather,
    "STABLEHLO_PAD": _pad,
    "STABLEHLO_REDUCE_WINDOW": _reduce_window,
    "STABLEHLO_SCATTER": _scatter,
}
