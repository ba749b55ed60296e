"""Operators that only move or repeat elements, to places that follow from sizes."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from tvm import relax

from farm.compiler import sizes
from farm.compiler.frontend.onnx_graph import matching
from farm.compiler.frontend.onnx_graph.values import Node, Rule, Value, concat, constant, counting
from farm.compiler.sizes import Size, is_open, larger, smaller

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate"}
_MOST_PARTS = 16
"""A kernel's code grows with its operands, and equal groups of them share one kernel."""


def _reshaped(x: Value, shape: tuple[Size, ...]) -> Value:
    if shape == x.shape:
        return x
    if is_open(x.size - math.prod(shape)):
        x.graph.require_equal(x.size, math.prod(shape), "the new shape has another number of elements")
    if not is_open(x.size) and is_open(*shape):  # TVM would take the sizes for the same by their product.
        x = x.reshape(-1).window([math.prod(shape)])
    return x.graph.emit(relax.op.reshape(x.expr, shape))


def _reshape(node: Node) -> Value:
    x, given, simple = node.inputs[0], node.sizes("shape", 1), node.graph.simple
    inferred = [1 if size == -1 else 0 if -1 in given else simple(sizes.is_less(size, 0)) for size in given]
    shape = [larger(size, 0) for size in given]
    for axis, (size, own) in enumerate(zip(() if node.get("allowzero") else given, x.shape, strict=False)):
        if is_open(size) and sizes.never_negative(size):  # A 0 would be the input's size, which nobody means.
            node.graph.require(size - smaller(own, 1), "a size of 0 is ambiguous here")
        else:
            shape[axis] = simple(shape[axis] + simple(sizes.is_equal(size, 0)) * own)
    if any(inferred):
        rest = simple(x.size // simple(math.prod(map(operator.add, shape, inferred))))
        shape = [simple(size + flag * rest) for size, flag in zip(shape, inferred, strict=True)]
    return _reshaped(x, tuple(shape))


def _flatten(node: Node) -> Value:
    x, axis = node.inputs[0], node.get("axis", 1)
    return _reshaped(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def _squeeze(node: Node) -> Value | None:
    x, axes = node.inputs[0], node.setting("axes", 1)
    if not is_open(*x.shape):
        return None
    if not axes and any(is_open(sizes.is_equal(size, 1)) for size in x.shape):
        raise sizes.NotFixed("the rank of its result depends on a size")
    axes = [axis % x.rank for axis in axes or range(x.rank) if axes or x.shape[axis] == 1]
    ones = matching.of_shape(x, [1 if axis in axes else size for axis, size in enumerate(x.shape)])
    return node.graph.emit(relax.op.squeeze(ones.expr, axes))


def _expand(node: Node) -> Value:
    x = node.inputs[0]
    shape = matching.broadcast(node.graph, x.shape, node.sizes("shape", 1))
    if math.prod(shape) == x.size:
        return _reshaped(x, shape)
    if is_open(*shape):  # A window that does not advance is the same in every kind of code.
        x = x.reshape(*[1] * (len(shape) - x.rank), *x.shape)
        return x.window(
            shape, steps=[1 if a == b else sizes.is_less(1, a) for a, b in zip(x.shape, shape, strict=True)]
        )
    return node.graph.emit(relax.op.broadcast_to(matching.fitted(x, shape).expr, shape))


def _constant_of_shape(node: Node) -> Value:
    given = node.get("value")
    value = np.float32(0) if given is None else onnx.numpy_helper.to_array(given)
    return constant(node.graph, np.reshape(value, ())).expand(*node.graph.sizes_in(node.inputs[0]))


def _range(node: Node) -> Value:
    start, limit, step = (each.reshape() for each in node.inputs)
    if start.is_float:
        count = ((limit - start) / step).op("Ceil")
    else:
        count = (limit - start + step - (step.like(1).where(step > 0, -1))) / step
    places = counting(node.graph, node.graph.count_in(count)).cast(start.dtype)
    result: Value = places * step + start
    return result


def _tile(node: Node) -> Value | None:
    x, repeats = node.inputs[0], node.sizes("repeats", 1)
    if node.inputs[1].known is not None and not is_open(*x.shape):
        return None
    shape = [size * times for size, times in zip(x.shape, repeats, strict=True)]

    def element(index: Sequence[Any], data: Any) -> Any:
        return data(
            *(i if times == 1 else i % size for i, size, times in zip(index, x.shape, repeats, strict=True))
        )

    result: Value = x.computed("tile", shape, element)
    return result


def _transpose(node: Node) -> Value | None:
    x = node.inputs[0]
    return x if x.rank < 2 or node.get("perm") == list(range(x.rank)) else None


def _slice(node: Node) -> Value:
    x: Value = node.inputs[0]
    starts, ends = node.sizes("starts", 1), node.sizes("ends", 2)
    axes, steps = node.setting("axes", 3) or range(len(starts)), node.setting("steps", 4) or [1] * len(starts)
    if is_open(*x.shape, *starts, *ends):
        parts = [(size, 0, 1) for size in x.shape]
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
            count, first = map(node.graph.simple, _part(x.shape[axis], start, end, step))
            parts[axis] = count, first, step
        counts, starts, steps = zip(*parts, strict=True)
        return x if counts == x.shape and set(steps) == {1} else x.window(counts, starts, steps)
    chosen = {}
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        length = x.shape[axis]
        # Going backwards from before the first element, ONNX starts at it, where Python gives nothing.
        if (kept := range(length)[max(start, -length) : end : step]) != range(length):
            chosen[axis % x.rank] = kept
    if not all(chosen.values()):
        shape = [len(chosen.get(axis, range(length))) for axis, length in enumerate(x.shape)]
        return constant(x.graph, np.empty(shape, x.dtype))
    if forwards := {axis: kept for axis, kept in chosen.items() if kept.step > 0}:
        limits = zip(
            *((kept.start, kept.stop, min(kept.step, x.size)) for kept in forwards.values()), strict=True
        )
        x = x.graph.emit(relax.op.strided_slice(x.expr, list(forwards), *map(list, limits)))
    for axis in chosen.keys() - forwards.keys():
        x = x.take(list(chosen[axis]), axis)
    return x


def _part(length: Size, start: Size, end: Size, step: int) -> tuple[Size, Size]:
    """Return how many elements a slice takes along one axis, and the first."""

    def place(number: Size, low: int, high: Size) -> Size:
        if not is_open(number) and abs(number) >= sizes.UNBOUNDED:
            return high if number > 0 else low
        return smaller(larger(number + sizes.is_less(number, 0) * length, low), high)

    if step > 0:
        start, end = place(start, 0, length), place(end, 0, length)
    else:
        start, end = place(start, 0, length - 1), place(end, -1, length - 1)
    return larger(-((start - end) // step), 0), larger(start, 0)


def _split(node: Node) -> tuple[Value, ...]:
    """As slices, each of which fuses with what reads it."""
    x, axis, count = node.inputs[0], node.get("axis", 0), len(node.wanted)
    lengths = node.sizes("split", 1) or [-(-x.shape[axis] // count)] * count
    edges = itertools.accumulate(lengths, initial=0)
    return tuple(x.slice(axis, start, stop) for start, stop in itertools.pairwise(edges))


def _concat(node: Node) -> Value:
    parts: list[Value] = [value for value in node.inputs if value.size] or node.inputs
    axis = node.get("axis") % parts[0].rank
    if len(parts) > _MOST_PARTS:
        starts = range(0, len(parts), _MOST_PARTS)
        return concat([concat(parts[start : start + _MOST_PARTS], axis) for start in starts], axis)
    return (
        parts[0] if len(parts) == 1 else node.graph.emit(relax.op.concat([part.expr for part in parts], axis))
    )


def _pad(node: Node) -> Value:
    """TVM's is a finished kernel, which no layout passes through."""
    x: Value = node.inputs[0]
    fill, mode, pads = node.operands(3)[2], node.get("mode", "constant"), node.sizes("pads", 1)
    widths = np.zeros((x.rank, 2), object if is_open(*pads, *x.shape) else int)
    widths[node.setting("axes", 3) or slice(None)] = np.reshape(pads, (2, -1)).T
    if widths.dtype == object:
        return _open_pad(
            x, widths.tolist(), mode, x.like(fill if fill and fill.size else node.get("value", 0))
        )
    shape = (widths.sum(axis=1) + x.shape).tolist()
    for axis, (before, after) in enumerate(widths.tolist()):
        x = x.slice(axis, max(-before, 0), x.shape[axis] + min(after, 0))
    widths = widths.clip(0)
    if not x.size:
        return x.like(fill or 0).reshape().expand(*shape)
    if not widths.any():
        return x
    if mode == "wrap" or (mode == "reflect" and (widths.max(axis=1) >= x.shape).any()):
        for axis in np.flatnonzero(widths.any(axis=1)).tolist():
            x = x.take(np.pad(np.arange(x.shape[axis]), widths[axis], mode), axis)
        return x
    is_plain = fill is None or not fill.size or (fill.known is not None and np.isfinite(fill.known).all())
    number = fill.known.item() if is_plain and fill is not None and fill.size else node.get("value", 0)
    padded = x.graph.emit(relax.op.nn.pad(x.expr, widths.ravel().tolist(), _PAD_MODES[mode], float(number)))
    return padded if is_plain else padded.where(np.pad(np.ones(x.shape, bool), widths), fill.reshape())


def _open_pad(x: Value, widths: Sequence[Sequence[Size]], mode: str, fill: Value) -> Value:
    shape = [size + sum(both) for size, both in zip(x.shape, widths, strict=True)]
    padded = [axis for axis, both in enumerate(widths) if any(both)]
    if mode == "constant":
        return x.window(shape, [-before for before, _ in widths], fill=fill.reshape()) if padded else x
    for axis in padded:
        (before, after), whole = widths[axis], x.shape[axis]
        x = x.slice(axis, larger(-before, 0), whole + smaller(after, 0))
        places, length = counting(x.graph, shape[axis]) - larger(before, 0), x.shape[axis]
        if mode == "reflect":
            period = larger(2 * length - 2, 1)
            places = places.like(length - 1) - (places.op("Mod", period) - (length - 1)).op("Abs")
        x = x.take(places.op("Mod", larger(length, 1)) if mode == "wrap" else places.op("Max", 0), axis)
    return x


def _depth_to_space(node: Node) -> Value | None:
    x: Value = node.inputs[0]
    (items, channels, height, width), size = x.shape, node.get("blocksize")
    if not is_open(*x.shape):
        return None
    depth, is_last = channels // size**2, node.get("mode") == "CRD"
    blocks = x.reshape(items, *((depth, size, size) if is_last else (size, size, depth)), height, width)
    order = (0, 1, 4, 2, 5, 3) if is_last else (0, 3, 4, 1, 5, 2)
    return blocks.permute(*order).reshape(items, depth, height * size, width * size)


def _space_to_depth(node: Node) -> Value:
    x: Value = node.inputs[0]
    (items, channels, height, width), size = x.shape, node.get("blocksize")
    order = (0, 1, 3, 5, 2, 4) if node.get("mode") == "CRD" else (0, 3, 5, 1, 2, 4)
    blocks = x.reshape(items, channels, height // size, size, width // size, size)
    return blocks.permute(*order).reshape(items, -1, height // size, width // size)


def _trilu(node: Node) -> Value:
    x: Value = node.inputs[0]
    rows, columns = (counting(node.graph, size) for size in x.shape[-2:])
    diagonal = rows.reshape(-1, 1) + ((shift := node.operands(2)[1]) and shift.reshape())
    return x.where(columns.op("GreaterOrEqual" if node.get("upper", 1) else "LessOrEqual", diagonal), 0)


RULES: dict[str, Rule] = {
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "Flatten": _flatten,
    "Range": _range,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Pad": _pad,
    "Reshape": _reshape,
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Transpose": _transpose,
    "Trilu": _trilu,
}
