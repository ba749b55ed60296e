"""Finds the nodes at which the values of a model's inputs decide a branch, a loop's length or a size."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import onnx

_SEARCHES = {
    "If": (0,),
    "Loop": (0, 1),
    "NonZero": (0,),
    "Unique": (0,),
    "Compress": (1,),
    "NonMaxSuppression": (0, 1, 3, 4),
}
"""The operands that any value may have."""
_SIZES = {
    "Loop": (0,),
    "NonMaxSuppression": (2,),
    "Range": (0, 1, 2),
    "ConstantOfShape": (0,),
    "Slice": (1, 2, 3, 4),
    "Resize": (2, 3),
    **dict.fromkeys(("Reshape", "Expand", "Tile", "TopK", "Pad", "Split", "OneHot", "Upsample"), (1,)),
}
"""The operands that are sizes, and so must be small."""


@dataclass(frozen=True)
class Decision:
    node: onnx.NodeProto
    inputs: frozenset[str]
    """Those of the model's inputs whose values reach it."""
    takes_a_size: bool


def decisions(graph: onnx.GraphProto) -> list[Decision]:
    return list(_within(graph, {value.name: frozenset([value.name]) for value in graph.input}))


def sizing_inputs(graph: onnx.GraphProto) -> set[str]:
    """Return the inputs from whose values a size is computed."""
    return {name for each in decisions(graph) if each.takes_a_size for name in each.inputs}


def _within(graph: onnx.GraphProto, origins: dict[str, frozenset[str]]) -> Iterator[Decision]:
    def reaching(names: list[str]) -> frozenset[str]:
        return frozenset[str]().union(*(origins.get(name, ()) for name in names))

    for node in graph.node:
        for operands in (_SEARCHES, _SIZES):
            places = operands.get(node.op_type, ())
            if inputs := reaching([name for place, name in enumerate(node.input) if place in places]):
                yield Decision(node, inputs, operands is _SIZES)
        read = reaching([] if node.op_type in ("Shape", "Size") else list(node.input))
        for inner in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
            origins |= {value.name: read for value in inner.input}
            yield from _within(inner, origins)
            if node.op_type == "Loop" and (inputs := reaching([inner.output[0].name])):
                yield Decision(node, inputs, False)
            read |= reaching([value.name for value in inner.output])
        origins |= dict.fromkeys(filter(None, node.output), read)
