"""Makes the open sizes of a node's operands agree, where the model only implies that they do.

TVM gives up on two sizes that it cannot prove equal. Whether they are, or whether one is 1 and is to be
broadcast, is then found out on the device.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tvm import sym

from farm.compiler import sizes
from farm.compiler.frontend.onnx_graph.values import Graph, Node, Value
from farm.compiler.sizes import Size

_BROADCASTING = frozenset(
    {
        *("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Max", "Min", "Mean", "Sum", "PRelu", "Where"),
        *("And", "Or", "Xor", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitShift"),
        *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
    }
)


def operands(node: Node) -> list[Value]:
    """Return the node's inputs with sizes that TVM sees to agree."""
    values: list[Value] = node.inputs
    if node.operator in _BROADCASTING:
        shape = broadcast(node.graph, *(each.shape for each in values))
        return [fitted(each, shape) for each in values]
    if node.operator == "MatMul":
        left, right = values
        depth, at = _simplest([left.shape[-1], right.shape[-2:][0]]), max(right.rank - 2, 0)
        left = of_shape(left, (*left.shape[:-1], depth))
        right = of_shape(right, (*right.shape[:at], depth, *right.shape[at + 1 :]))
        batch = broadcast(node.graph, left.shape[:-2], right.shape[:-2])
        return [fitted(each, (*batch, *each.shape[-2:])) for each in (left, right)]
    if node.operator == "Concat":
        values = [each for each in values if each.size] or values
        axis = node.get("axis") % values[0].rank
        shape = tuple(map(_simplest, zip(*(each.shape for each in values), strict=True)))
        return [of_shape(each, (*shape[:axis], each.shape[axis], *shape[axis + 1 :])) for each in values]
    return values


def of_shape(x: Value, shape: Sequence[Size]) -> Value:
    """Return the value with sizes that its own must equal when the model runs."""
    if all(map(_are_alike, x.shape, shape)):
        return x
    for own, wanted in zip(x.shape, shape, strict=True):
        x.graph.require_equal(own, wanted, "the sizes of its inputs do not agree")
    return x.window(shape)


def broadcast(graph: Graph, *shapes: Sequence[Size]) -> tuple[Size, ...]:
    rank = max(map(len, shapes))
    by_axis = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True)
    return tuple(functools.reduce(functools.partial(_broadcast, graph), each) for each in by_axis)


def fitted(x: Value, shape: Sequence[Size]) -> Value:
    """Give a value the sizes that `broadcast` found, but for those that are always 1."""
    found = [
        own if own == 1 else size for own, size in zip(x.shape, shape[len(shape) - x.rank :], strict=True)
    ]
    if all(map(_are_alike, x.shape, found)):
        return x
    steps = [1 if own == size else sizes.is_less(1, own) for own, size in zip(x.shape, found, strict=True)]
    return x.window(found, steps=steps)


def _broadcast(graph: Graph, first: Size, second: Size) -> Size:
    if first in (1, second) or second == 1:
        return second if first == 1 else first
    never_one = [each for each in (first, second) if sizes.is_equal(each, 1) == 0]
    size = (
        _simplest(never_one)
        if never_one
        else graph.simple(sizes.chosen(sizes.is_equal(first, 1), second, first))
    )
    for each in (first, second):
        fits = sizes.is_equal(each, size) + sizes.is_equal(each, 1)
        graph.require(fits - 1, "the sizes of its inputs cannot be broadcast")
    return size


def _simplest(some: Sequence[Size]) -> Size:
    return min(some, key=lambda size: (sizes.is_open(size), len(repr(size))))


def _are_alike(first: Size, second: Size) -> bool:
    if first != second or not sizes.is_open(first):
        return bool(first == second)
    return bool(sym.Analyzer().can_prove_equal(first.asobject(), second.asobject()))
