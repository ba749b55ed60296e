"""Sequences and optional values exist only while importing, as Python's lists and None."""

from __future__ import annotations

import itertools

import numpy as np

from farm.compiler.frontend.onnx_graph.values import Node, Rule, Value, concat, constant, integers, stack


def _insert(node: Node) -> list[Value]:
    items = list(node.inputs[0])
    items.insert(_position(node, 2, len(items)), node.inputs[1])
    return items


def _erase(node: Node) -> list[Value]:
    items = list(node.inputs[0])
    del items[_position(node, 1, -1)]
    return items


def _position(node: Node, operand: int, default: int = 0) -> int:
    return int(np.asarray(node.setting("position", operand, default)).item())


def _split(node: Node) -> list[Value]:
    x, axis, sizes = node.inputs[0], node.get("axis", 0), node.sizes("split", 1)
    if sizes is None and not node.get("keepdims", 1):
        return [x.take(place, axis) for place in range(x.shape[axis])]
    ends = (
        [*itertools.accumulate(sizes)] if isinstance(sizes, list) else range(0, x.shape[axis], sizes or 1)[1:]
    )
    edges = [0, *ends] if isinstance(sizes, list) else [0, *ends, x.shape[axis]]
    return [x.slice(axis, start, stop) for start, stop in itertools.pairwise(edges)]


RULES: dict[str, Rule] = {
    "ConcatFromSequence": lambda node: (stack if node.get("new_axis") else concat)(
        node.inputs[0], node.get("axis")
    ),
    "Optional": lambda node: node.operands(1)[0],
    "OptionalGetElement": lambda node: node.inputs[0],
    "OptionalHasElement": lambda node: constant(node.graph, np.asarray(node.operands(1)[0] is not None)),
    "SequenceAt": lambda node: node.inputs[0][_position(node, 1)],
    "SequenceConstruct": lambda node: list(node.inputs),
    "SequenceEmpty": lambda node: [],
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": lambda node: constant(node.graph, integers(len(node.inputs[0]))),
    "SplitToSequence": _split,
}
