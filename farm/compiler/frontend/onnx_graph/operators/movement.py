"""Operators that only move elements, to places that are known while compiling."""

from __future__ import annotations

import itertools
import math

import numpy as np
from tvm import relax

from farm.compiler.frontend.onnx_graph.values import Node, Rule, Value, concat, constant

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate"}
_MOST_PARTS = 16
"""A kernel's code grows with its operands, and equal groups of them share one kernel."""


def _reshaped(x: Value, shape: tuple[int, ...]) -> Value:
    return x if shape == x.shape else x.graph.emit(relax.op.reshape(x.expr, shape))


def _reshape(node: Node) -> Value:
    x, sizes = node.inputs[0], node.setting("shape", 1)
    sizes = [size or (0 if node.get("allowzero") else x.shape[axis]) for axis, size in enumerate(sizes)]
    return _reshaped(x, tuple(x.size // -math.prod(sizes) if size == -1 else size for size in sizes))


def _expand(node: Node) -> Value:
    x = node.inputs[0]
    shape = np.broadcast_shapes(x.shape, node.setting("shape", 1))
    if math.prod(shape) == x.size:
        return _reshaped(x, shape)
    return node.graph.emit(relax.op.broadcast_to(x.expr, shape))


def _transpose(node: Node) -> Value | None:
    x = node.inputs[0]
    return x if x.rank < 2 or node.get("perm") == list(range(x.rank)) else None


def _slice(node: Node) -> Value:
    x: Value = node.inputs[0]
    starts, ends = node.setting("starts", 1), node.setting("ends", 2)
    axes, steps = node.setting("axes", 3) or range(len(starts)), node.setting("steps", 4) or [1] * len(starts)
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


def _split(node: Node) -> tuple[Value, ...]:
    """As slices, each of which fuses with what reads it."""
    x, axis, count = node.inputs[0], node.get("axis", 0), len(node.wanted)
    sizes = node.setting("split", 1) or [-(-x.shape[axis] // count)] * count
    edges = itertools.accumulate(sizes, initial=0)
    return tuple(x.slice(axis, start, stop) for start, stop in itertools.pairwise(edges))


def _concat(node: Node) -> Value:
    parts: list[Value] = [value for value in node.inputs if value.size]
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
    fill, mode, pads = node.operands(3)[2], node.get("mode", "constant"), node.setting("pads", 1)
    widths = np.zeros((x.rank, 2), int)
    widths[node.setting("axes", 3) or slice(None)] = np.reshape(pads, (2, -1)).T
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


def _space_to_depth(node: Node) -> Value:
    x: Value = node.inputs[0]
    (items, channels, height, width), size = x.shape, node.get("blocksize")
    order = (0, 1, 3, 5, 2, 4) if node.get("mode") == "CRD" else (0, 3, 5, 1, 2, 4)
    blocks = x.reshape(items, channels, height // size, size, width // size, size)
    return blocks.permute(*order).reshape(items, -1, height // size, width // size)


def _trilu(node: Node) -> Value:
    x: Value = node.inputs[0]
    triangle = np.triu if node.get("upper", 1) else np.tril
    return x.where(triangle(np.ones(x.shape[-2:], bool), np.asarray(node.setting("k", 1, 0)).item()), 0)


RULES: dict[str, Rule] = {
    "Concat": _concat,
    "Expand": _expand,
    "Pad": _pad,
    "Reshape": _reshape,
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Transpose": _transpose,
    "Trilu": _trilu,
}
