"""Operators that call other graphs of the file."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from farm.workloads.formats.tflite.graph import Value
from farm.workloads.formats.tflite.layer import Layer, Rule, Stored


def _operands(layer: Layer, first: int = 0) -> list[Stored]:
    return [layer.stored(place) for place in range(first, len(layer.inputs))]


def _either(first: Value, second: Value) -> Value:
    """Return a new value with the sizes that these two share."""
    if first.rank != second.rank:
        return Value(first.graph, first.dtype, None)
    sizes = tuple(a if a == b else None for a, b in zip(first.sizes, second.sizes, strict=True))
    return Value(first.graph, first.dtype, sizes)


def _if(layer: Layer) -> list[Value]:
    graph, branches = layer.graph, {}
    for side in ("then", "else"):
        outer = graph.open([])
        results = layer.call(layer.option(f"{side}SubgraphIndex"), _operands(layer, 1))
        branches[f"{side}_branch"] = graph.close([each.value for each in results], outer)
    outputs = list(map(_either, *(body.outputs for body in branches.values())))
    graph.append("If", [layer.raw().reshape()], outputs, **branches)
    return outputs


def _while(layer: Layer) -> list[Stored]:
    """What the body only hands on, as it does weights, is no value of the loop."""
    graph, given, number = layer.graph, _operands(layer), layer.option("bodySubgraphIndex")
    source = layer.model.subgraphs[number]
    changing = [place for place in range(len(given)) if source.inputs[place] != source.outputs[place]]

    def with_values(values: Sequence[Value]) -> list[Stored]:
        own = dict(zip(changing, values, strict=True))
        return [replace(each, value=own.get(place, each.value)) for place, each in enumerate(given)]

    def goes_on(operands: Sequence[Stored]) -> Value:
        return layer.call(layer.option("condSubgraphIndex"), operands)[0].value.reshape()

    starts = [given[place].value for place in changing]
    carried = [_either(value, value) for value in starts]
    while True:  # A size that a round changes is open in all of them.
        counter, flag = (Value(graph, np.dtype(kind), ()) for kind in ("int64", "bool"))
        outer = graph.open([counter, flag, *carried])
        results = layer.call(number, with_values(carried))
        body = graph.close([goes_on(results), *(results[place].value for place in changing)], outer)
        outputs = list(map(_either, carried, body.outputs[1:]))
        if all(a.shape == b.shape for a, b in zip(carried, outputs, strict=True)):
            break
        carried = outputs
    graph.append("Loop", [None, goes_on(given), *starts], outputs, body=body)
    return with_values(outputs)


RULES: dict[str, Rule] = {
    "IF": _if,
    "STABLEHLO_COMPOSITE": lambda layer: layer.call(
        layer.option("decompositionSubgraphIndex"), _operands(layer)
    ),
    "WHILE": _while,
}
