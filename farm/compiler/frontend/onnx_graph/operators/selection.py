"""Operators that select as many elements as their data says. That number is read from the device."""

from __future__ import annotations

import math

import numpy as np
from tvm import relax

from farm.compiler import sizes, suppression
from farm.compiler.frontend.onnx_graph import matching
from farm.compiler.frontend.onnx_graph.values import Node, Refused, Rule, Value, counting, integers, stack


def _places(flags: Value) -> Value:
    """Return where a vector is true. The places of the false values are written to a spare slot."""
    graph = flags.graph
    if flags.known is not None:
        return flags.like(np.flatnonzero(flags.known))
    ones = flags.cast("int64")
    count = graph.count_in(ones.reduce("Sum", [0]), flags.size)
    slots = (ones.op("CumSum", integers(0)) - 1).where(flags, count)
    room = slots.like(0).expand(count + 1)
    return room.op("ScatterElements", slots, counting(graph, flags.size)).slice(0, 0, count)


def _non_zero(node: Node) -> Value:
    """Exporters ask again for each use of a mask. One answer gives all those uses the same size."""
    x: Value = node.inputs[0]
    found = node.graph.scope.found
    if (key := ("NonZero", x.expr)) not in found:
        places = _places(x.cast("bool").reshape(x.size))
        shape = [sizes.larger(size, 1) for size in x.shape or (1,)]
        rows = [(places / math.prod(shape[n + 1 :])).op("Mod", size) for n, size in enumerate(shape)]
        found[key] = stack(rows, 0)
    result: Value = found[key]
    return result


def _compress(node: Node) -> Value:
    x: Value = node.inputs[0] if "axis" in node.attributes else node.inputs[0].reshape(-1)
    axis = node.get("axis", 0)
    return x.take(_places(node.inputs[1].slice(0, 0, x.shape[axis])), axis)


def _sorted(keys: Value) -> list[Value]:
    return keys.ops("TopK", integers([keys.size]), count=2, largest=0)


def _unique(node: Node) -> tuple[Value, ...]:
    x: Value = node.inputs[0] if "axis" in node.attributes else node.inputs[0].reshape(-1)
    axis = node.get("axis", 0)
    length = x.shape[axis]
    keys, order = _sorted(x if x.rank == 1 else _ranks(x.move(axis, 0).reshape(length, -1)))
    places = counting(node.graph, length)
    is_first = keys.equals(keys.take((places - 1).op("Max", 0))).op("Not").op("Or", places.equals(0))
    starts = _places(is_first)
    first = order.take(starts)
    counts = starts.pad(0, 0, 1, length).slice(0, 1, sizes.UNBOUNDED) - starts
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
    boxes, scores, most, overlap, least = node.operands(5)
    items, classes, count = scores.shape
    boxes = matching.of_shape(boxes, (items, count, 4))
    first, second = boxes.parts(2, 2)
    if node.get("center_point_box"):
        first, second = first - second / 2, first + second / 2
    corners = first.op("Min", second).op("Concat", first.op("Max", second), axis=2)
    most = (most or boxes.like(integers(0))).reshape()
    slots = count if most.known is None else sizes.smaller(count, max(most.known.item(), 0))
    takes_part = scores.equals(scores) if least is None else scores > least.reshape()
    operands = (
        corners,
        scores,
        takes_part.cast("int32"),
        most.reshape(1),
        (overlap or boxes.like(0)).reshape(1),
    )
    chosen = node.graph.emit(suppression.call(node.graph.builder, [each.expr for each in operands], slots))
    chosen = chosen.slice(2, 0, slots).reshape(items * classes * slots)
    places, slots, classes = _places(chosen > -1), sizes.larger(slots, 1), sizes.larger(classes, 1)
    return stack(
        [places / (classes * slots), (places / slots).op("Mod", classes), chosen.take(places).cast("int64")],
        1,
    )


def _top_k(node: Node) -> tuple[Value, ...]:
    x, axis = node.inputs[0], node.get("axis", -1)
    if x.dtype == "uint64":
        raise Refused("TVM cannot sort uint64")
    count = node.graph.count_in(node.inputs[1]) if node.opset > 1 and node.inputs[1:] else node.get("k")
    node.graph.require(x.shape[axis] - count, "it asks for more elements than there are")
    # To TVM, a count of 0 means all.
    settings = (0 if sizes.is_open(count) else count, axis, "both", bool(node.get("largest", 1)), "int64")
    both = node.graph.builder.emit(relax.op.topk(x.expr, *settings))
    return tuple(node.graph.emit(relax.TupleGetItem(both, n)).slice(axis, 0, count) for n in (0, 1))


RULES: dict[str, Rule] = {
    "Compress": _compress,
    "NonMaxSuppression": _non_max_suppression,
    "NonZero": _non_zero,
    "TopK": _top_k,
    "Unique": _unique,
}
