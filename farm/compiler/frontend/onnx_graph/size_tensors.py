"""Small tensors of integers that hold open sizes, as `Shape` gives, and the operators that work on them.

They are NumPy arrays of objects while the model is imported, so that a size keeps its identity on its way to
the `Reshape` that uses it. Booleans are 0 and 1.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import te, tirx

from farm.compiler import sizes
from farm.compiler.frontend.onnx_graph import samples
from farm.compiler.frontend.onnx_graph.values import Node, Value, dtype_named
from farm.compiler.sizes import Size
from farm.compiler.statements import ravel
from farm.workloads.tensors import Array

MOST_ELEMENTS = 64


def _divided(top: Size, bottom: Size) -> Size:
    """ONNX rounds towards zero."""
    if bottom == 0:
        raise sizes.NotFixed("it divides by zero")
    if not sizes.is_open(bottom) and bottom < 0:
        top, bottom = -top, -bottom
    return sizes.larger(top, 0) // bottom - sizes.larger(-top, 0) // bottom


_ON_EACH: dict[str, Callable[..., Size]] = {
    "Abs": lambda x: sizes.larger(x, -x),
    "Add": operator.add,
    "And": operator.mul,
    "Div": _divided,
    "Equal": sizes.is_equal,
    "Greater": lambda a, b: sizes.is_less(b, a),
    "GreaterOrEqual": lambda a, b: 1 - sizes.is_less(a, b),
    "Less": sizes.is_less,
    "LessOrEqual": lambda a, b: 1 - sizes.is_less(b, a),
    "Max": lambda *some: functools.reduce(sizes.larger, some),
    "Min": lambda *some: functools.reduce(sizes.smaller, some),
    "Mod": operator.mod,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": lambda x: 1 - x,
    "Or": sizes.larger,
    "Sub": operator.sub,
    "Where": sizes.chosen,
}
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_OVER_ALL: dict[str, Callable[..., Size]] = {
    "ReduceMax": _ON_EACH["Max"],
    "ReduceMin": _ON_EACH["Min"],
    "ReduceProd": lambda *some: math.prod(some),
    "ReduceSum": lambda *some: sum(some),
}
_MOVES = (
    "Expand",
    "Flatten",
    "Gather",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Tile",
    "Transpose",
    "Unsqueeze",
)
_WIDE = ("int64", "int32", "bool")


def operands(node: Node) -> list[Value] | None:
    """Return the inputs that may hold open sizes, if `evaluate` can take the node once it has those."""
    name, given = node.operator, [each for each in node.inputs if each is not None]
    is_single = name in _MOVES or name in _OVER_ALL or name == "Cast"
    if node.domain or not (is_single or name in _ON_EACH or name == "Concat") or node.get("fmod"):
        return None
    data = given[:1] if is_single else given
    if any(each.known is None for each in given[len(data) :]):
        return None
    if (name == "Cast" and dtype_named(node.get("to")) not in _WIDE) or (
        name in _OVER_ALL and data[0].rank != 1
    ):
        return None
    if name in ("Expand", "Tile") and math.prod(given[1].known.tolist()) > MOST_ELEMENTS:
        return None
    return data if all(map(is_small, data)) else None


def is_small(value: Value) -> bool:
    return value.dtype in _WIDE and not sizes.is_open(value.size) and value.size <= MOST_ELEMENTS


def evaluate(node: Node, data: Sequence[Array]) -> list[tuple[Array, str]]:
    """Return each output with its type. `data` has the contents of the node's `operands`."""
    name, dtype = node.operator, node.inputs[len(data) - 1].dtype
    if name == "Cast":
        dtype = dtype_named(node.get("to"))
        return [(_each(lambda x: 1 - sizes.is_equal(x, 0), data) if dtype == "bool" else data[0], dtype)]
    if name in _ON_EACH:
        return [(_each(_ON_EACH[name], data), "bool" if name in _COMPARISONS else dtype)]
    if name in _OVER_ALL:
        return [(np.full([1] * node.get("keepdims", 1), _OVER_ALL[name](*data[0]), object), dtype)]
    if name == "Concat":
        return [(np.concatenate(data, node.get("axis")), dtype)]
    # The operator is done on the elements' numbers.
    numbers = np.arange(data[0].size).reshape(data[0].shape)
    moved = samples.evaluate(node, [numbers, *(each and each.known for each in node.inputs[1:])])
    return [(np.asarray(data[0].ravel()[each], object), dtype) for each in moved if each is not None]


def on_device(contents: Array, dtype: str) -> te.Tensor:
    def element(*index: Any) -> Any:
        *others, value = map(sizes.expression, contents.flat)
        for place, other in enumerate(others):
            value = tirx.Select(
                tirx.EQ(ravel(index, contents.shape).astype("int64"), sizes.expression(place)), other, value
            )
        return value > 0 if dtype == "bool" else value.astype(dtype)

    return te.compute(contents.shape, element, "sizes")


def _each(function: Callable[..., Size], data: Sequence[Array]) -> Array:
    return np.asarray(np.frompyfunc(function, len(data), 1)(*data), object)
