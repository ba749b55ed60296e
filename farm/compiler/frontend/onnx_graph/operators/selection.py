"""Operators that select as many elements as their data says. Only that number is fixed while compiling."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from farm.compiler.frontend.onnx_graph import tvm_converters
from farm.compiler.frontend.onnx_graph.values import Node, Refused, Rule, Value, constant, integers, stack


def _output_shape(node: Node, output: int = 0) -> tuple[int, ...]:
    depends = frozenset().union(*(value.inputs for value in node.inputs if value))
    every = replace(node, wanted=(True,) * max(len(node.wanted), output + 1))
    return node.graph.fix(Value(node.graph, (), "", source=(every, output), inputs=depends), node).shape


def _places(flags: Value, count: int) -> Value:
    """Of the first `count` true values of a vector. All the others are written to a spare slot."""
    if flags.known is not None:
        return flags.like(np.flatnonzero(flags.known))
    if not count:
        return flags.like(integers([]))
    slots = (flags.cast("int64").op("CumSum", integers(0)) - 1).op("Min", count).where(flags, count)
    room = slots.like(np.zeros(count + 1, np.int64))
    return room.op("ScatterElements", slots, np.arange(flags.size)).slice(0, 0, count)


def _non_zero(node: Node) -> Value:
    x: Value = node.inputs[0]
    places = _places(x.cast("bool").reshape(-1), _output_shape(node)[1])
    shape = x.shape or (1,)
    return stack([(places / math.prod(shape[n + 1 :])).op("Mod", size) for n, size in enumerate(shape)], 0)


def _compress(node: Node) -> Value:
    x: Value = node.inputs[0] if "axis" in node.attributes else node.inputs[0].reshape(-1)
    flags, axis = node.inputs[1], node.get("axis", 0)
    count = int(flags.known.sum()) if flags.known is not None else _output_shape(node)[axis]
    return x.take(_places(flags, count), axis)


def _sorted(keys: Value) -> list[Value]:
    return keys.ops("TopK", integers([keys.size]), count=2, largest=0)


def _unique(node: Node) -> tuple[Value, ...]:
    x: Value = node.inputs[0] if "axis" in node.attributes else node.inputs[0].reshape(-1)
    axis = node.get("axis", 0)
    length, count = x.shape[axis], _output_shape(node)[axis]
    keys, order = _sorted(x if x.rank == 1 else _ranks(x.move(axis, 0).reshape(length, -1)))
    is_first = (
        keys.equals(keys.take(np.arange(length).clip(1) - 1)).op("Not").op("Or", np.arange(length) == 0)
    )
    starts = _places(is_first, count)
    first = order.take(starts)
    counts = starts.pad(0, -1, 1, length) - starts
    groups = is_first.cast("int64").op("CumSum", integers(0)) - 1
    inverse = groups.take(_sorted(order)[1])
    if not node.get("sorted", 1):
        first, moved = _sorted(first)
        counts, inverse = counts.take(moved), _sorted(moved)[1].take(inverse)
    return x.take(first, axis), first, inverse, counts


def _ranks(rows: Value) -> Value:
    """How many rows come before each in a dictionary's order."""
    mine, theirs = rows.reshape(rows.shape[0], 1, -1), rows
    differs = mine.equals(theirs).op("Not").cast("int32").op("ArgMax", axis=2)
    return (mine > theirs).cast("int64").op("GatherElements", differs, axis=2).reduce("Sum", [1, 2])


def _non_max_suppression(node: Node) -> Value:
    for position, value in enumerate(node.inputs[2:], 2):
        node.inputs[position] = value and constant(node.graph, node.graph.fix(value, node))
    shape = _output_shape(node)
    if not shape[0]:
        return constant(node.graph, np.empty(shape, np.int64))
    # TVM suppresses a box whose overlap equals the threshold, and leaves unused rows at the end.
    node.inputs = node.operands(5)
    overlap = np.float32(np.asarray(node.setting("iou_threshold", 3, 0)).item())
    node.inputs[3] = constant(node.graph, np.asarray(np.nextafter(overlap, np.float32(2))))
    (selected,) = tvm_converters.convert(node)
    return node.graph.emit(selected).slice(0, 0, shape[0])


def _top_k(node: Node) -> None:
    if node.inputs[0].dtype == "uint64":
        raise Refused("TVM cannot sort uint64")


RULES: dict[str, Rule] = {
    "Compress": _compress,
    "NonMaxSuppression": _non_max_suppression,
    "NonZero": _non_zero,
    "TopK": _top_k,
    "Unique": _unique,
}
