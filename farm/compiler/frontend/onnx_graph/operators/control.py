"""What is decided while compiling: constants, shapes, branches and loops. A loop is unrolled."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import onnx

from farm.compiler.frontend.onnx_graph.values import Node, Refused, Rule, Value, constant, integers, stack

MOST_ROUNDS = 4096


def _constant(node: Node) -> Value:
    ((name, value),) = node.attributes.items()
    if name == "value":
        return constant(node.graph, onnx.numpy_helper.to_array(value))
    if not name.startswith(("value_float", "value_int")):
        raise Refused(f"its {name} is no plain tensor")
    return constant(node.graph, np.asarray(value, np.float32 if "float" in name else np.int64))


def _shape(node: Node) -> Value:
    return constant(node.graph, integers(node.inputs[0].shape[node.get("start") : node.get("end")]))


def _eye_like(node: Node) -> Value:
    x = node.inputs[0]
    dtype = onnx.helper.tensor_dtype_to_np_dtype(node.get("dtype")) if node.get("dtype") else x.dtype
    return constant(node.graph, np.eye(x.shape[0], x.shape[1], node.get("k", 0), dtype))


def _if(node: Node) -> tuple[Any, ...]:
    branch = "then_branch" if node.graph.fix(node.inputs[0], node).item() else "else_branch"
    return tuple(node.graph.run(node.get(branch), [], node))


def _loop(node: Node) -> tuple[Any, ...]:
    graph, body = node.graph, node.get("body")
    limit, condition, *carried = node.operands(max(2, len(node.inputs)))
    going = condition or constant(graph, np.asarray(True))
    rounds = []
    for number in itertools.count() if limit is None else range(graph.fix(limit, node).item()):
        if not graph.fix(going, node).item():
            break
        _refuse_long(number)
        going, *outputs = graph.run(body, [constant(graph, integers(number)), going, *carried], node)
        carried, scanned = outputs[: len(carried)], outputs[len(carried) :]
        rounds.append(scanned)
    if not rounds and len(node.wanted) > len(carried):
        raise Refused("it makes no round on these inputs, so its scanned outputs have no shape")
    return (*carried, *(stack(values, 0) for values in zip(*rounds, strict=True)))


def _scan(node: Node) -> tuple[Any, ...]:
    if node.opset < 9:
        raise Refused("it has the batch axis of opset 8; export it with a later one")
    count = node.get("num_scan_inputs")
    carried, scanned = node.inputs[:-count], node.inputs[-count:]

    def each(name: str, number: int) -> int:
        return int(node.get(f"scan_{name}", [0] * (number + 1))[number])

    length = scanned[0].shape[each("input_axes", 0)]
    _refuse_long(length)
    rounds = []
    for step in range(length):
        items = [
            _item(x, length - 1 - step if each("input_directions", n) else step, each("input_axes", n))
            for n, x in enumerate(scanned)
        ]
        outputs = node.graph.run(node.get("body"), [*carried, *items], node)
        carried = outputs[: len(carried)]
        rounds.append(outputs[len(carried) :])
    stacked = (
        stack(values[:: -1 if each("output_directions", n) else 1], each("output_axes", n))
        for n, values in enumerate(zip(*rounds, strict=True))
    )
    return (*carried, *stacked)


def _item(x: Value, place: int, axis: int) -> Value:
    """A vector of one index travels as data, so that all rounds share a kernel."""
    return x.take([place], axis).op("Squeeze", integers([axis]))


def _refuse_long(rounds: int) -> None:
    if rounds >= MOST_ROUNDS:
        raise Refused(f"loops are unrolled, and it makes {MOST_ROUNDS:,} rounds or more")


RULES: dict[str, Rule] = {
    "CastLike": lambda node: node.inputs[0].cast(node.inputs[1].dtype),
    "Constant": _constant,
    "EyeLike": _eye_like,
    "Identity": lambda node: node.inputs[0],
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
    "Shape": _shape,
    "Size": lambda node: constant(node.graph, integers(node.inputs[0].size)),
}
