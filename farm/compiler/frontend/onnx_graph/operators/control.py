"""Constants, shapes, branches and loops. A loop whose few rounds are known while compiling is unrolled."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from farm.compiler import sizes
from farm.compiler.frontend.onnx_graph import matching, subgraphs
from farm.compiler.frontend.onnx_graph.values import (
    Node,
    Refused,
    Rule,
    Value,
    constant,
    counting,
    dtype_named,
    integers,
    stack,
)
from farm.core.errors import Unsupported

MOST_UNROLLED = 1024


class _Undecided(Refused):
    """The rounds of a loop cannot be counted while compiling."""


def _constant(node: Node) -> Value:
    ((name, value),) = node.attributes.items()
    if name == "value":
        return constant(node.graph, onnx.numpy_helper.to_array(value))
    if not name.startswith(("value_float", "value_int")):
        raise Refused(f"its {name} is no plain tensor")
    return constant(node.graph, np.asarray(value, np.float32 if "float" in name else np.int64))


def _of_shape(node: Node, numbers: Any) -> Value:
    result = constant(node.graph, integers(numbers))
    result.source, result.inputs = (node, 0), node.inputs[0].inputs
    return result


def _eye_like(node: Node) -> Value:
    x = node.inputs[0]
    rows, columns = (counting(node.graph, size) for size in x.shape)
    ones = (rows.reshape(-1, 1) + node.get("k", 0)).equals(columns)
    return ones.cast(dtype_named(node.get("dtype")) if node.get("dtype") else x.dtype)


def _if(node: Node) -> tuple[Any, ...]:
    def branch(name: str) -> Callable[[], list[Any]]:
        return lambda: node.graph.run(node.get(name), [], node)

    branches = branch("then_branch"), branch("else_branch")
    if node.inputs[0].known is None:
        # Branches may give sequences or different ranks, or fit only other inputs than these.
        with contextlib.suppress(Refused, Unsupported):
            return tuple(subgraphs.choose(node.inputs[0], *branches))
    return tuple(branches[0 if node.graph.fix(node.inputs[0], node).item() else 1]())


def _loop(node: Node) -> tuple[Any, ...]:
    graph = node.graph
    limit, condition, *carried = node.operands(max(2, len(node.inputs)))
    going = (condition or constant(graph, np.asarray(True))).reshape()

    def body(number: Value, state: Sequence[Value]) -> list[Any]:
        goes_on, *outputs = graph.run(node.get("body"), [number, *state], node)
        return [goes_on.reshape(), *outputs]

    def unrolled(value_of: Callable[[Value], Any]) -> tuple[Any, ...]:
        state, rounds = [going, *carried], []
        for number in itertools.count() if limit is None else range(value_of(limit)):
            if not value_of(state[0]):
                break
            if number == MOST_UNROLLED:
                raise _Undecided(f"it would have to be unrolled for over {MOST_UNROLLED:,} rounds")
            outputs = body(constant(graph, integers(number)), state)
            state, scanned = outputs[: len(state)], outputs[len(state) :]
            rounds.append(scanned)
        if not rounds and len(node.wanted) > len(carried):
            raise _Undecided("it makes no round on these inputs, so its scanned outputs have no shape")
        return (*state[1:], *(stack(values, 0) for values in zip(*rounds, strict=True)))

    with contextlib.suppress(_Undecided):
        return unrolled(_known)
    with contextlib.suppress(Refused):
        count = graph.count_in(limit, subgraphs.MOST_ROUNDS) if limit else subgraphs.MOST_ROUNDS
        return tuple(subgraphs.repeat(count, [going, *carried], body)[1:])
    return unrolled(lambda value: graph.fix(value, node).item())


def _known(value: Value) -> Any:
    if value.known is None:
        raise _Undecided
    return value.known.item()


def _scan(node: Node) -> tuple[Any, ...]:
    if node.opset < 9:
        raise Refused("it has the batch axis of opset 8; export it with a later one")
    count = node.get("num_scan_inputs")
    carried, scanned = node.inputs[:-count], node.inputs[-count:]

    def each(name: str, number: int) -> int:
        return int(node.get(f"scan_{name}", [0] * (number + 1))[number])

    length = scanned[0].shape[each("input_axes", 0)]
    for n, x in enumerate(scanned):
        node.graph.require_equal(x.shape[each("input_axes", n)], length, "its inputs differ in length")

    def body(step: Value, state: Sequence[Value]) -> list[Any]:
        items = [
            _item(
                x,
                step.like(length - 1) - step if each("input_directions", n) else step,
                each("input_axes", n),
            )
            for n, x in enumerate(scanned)
        ]
        return node.graph.run(node.get("body"), [*state, *items], node)

    results = counted(node, length, carried, body)
    stacked = (
        (whole.slice(0, -1, -sizes.UNBOUNDED, -1) if each("output_directions", n) else whole).move(
            0, each("output_axes", n)
        )
        for n, whole in enumerate(results[len(carried) :])
    )
    return (*results[: len(carried)], *stacked)


def counted(
    node: Node,
    count: sizes.Size,
    state: Sequence[Value],
    body: Callable[[Value, Sequence[Value]], Sequence[Value]],
) -> list[Value]:
    """Run `body` exactly `count` times, as `subgraphs.repeat` does but with no condition in the state."""
    graph, carried = node.graph, len(state)
    if not sizes.is_open(count) and 0 < count <= MOST_UNROLLED:
        rounds = []
        for step in range(count):
            outputs = body(constant(graph, integers(step)), state)
            state = outputs[:carried]
            rounds.append(outputs[carried:])
        return [*state, *(stack(values, 0) for values in zip(*rounds, strict=True))]
    going = constant(graph, np.asarray(True))
    results = subgraphs.repeat(count, [going, *state], lambda step, now: [going, *body(step, now[1:])])[1:]
    return [*results[:carried], *(matching.of_shape(x, (count, *x.shape[1:])) for x in results[carried:])]


def _item(x: Value, place: Value, axis: int) -> Value:
    """A vector of one index travels as data, so that all rounds share a kernel."""
    return x.take(place.reshape(1), axis).op("Squeeze", integers([axis]))


RULES: dict[str, Rule] = {
    "CastLike": lambda node: node.inputs[0].cast(node.inputs[1].dtype),
    "Constant": _constant,
    "EyeLike": _eye_like,
    "Identity": lambda node: node.inputs[0],
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
    "Shape": lambda node: _of_shape(node, node.inputs[0].shape[node.get("start") : node.get("end")]),
    "Size": lambda node: _of_shape(node, node.inputs[0].size),
}
