"""Random operators, which draw new numbers on the device in every call.

An element's bits are its place, enciphered by Philox 2x32-10. Each draw takes a new key from the model's seed
and its count of draws, so the numbers do not depend on the device or on its threads.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import ir, relax, te, tirx

from farm.compiler import rewrite, weights
from farm.compiler import statements as s
from farm.compiler.frontend.onnx_graph.values import (
    Graph,
    Node,
    Refused,
    Rule,
    Value,
    constant,
    dtype_named,
    integers,
)
from farm.compiler.sizes import Size

_ROUNDS, _FACTOR, _KEY_STEP = 10, 0xD256D193, 0x9E3779B9
_WORD = 32
_FRACTION_BITS = 24


def _unsigned(number: int) -> Any:
    return tirx.const(number, "uint64")


def _words(bits: Any) -> tuple[Any, Any]:
    """Return the low and the high word."""
    return bits & _unsigned(2**_WORD - 1), bits >> _unsigned(_WORD)


def _enciphered(counter: Any, key: Sequence[Any]) -> tuple[Any, Any]:
    """Words are held in 64 bits, since TVM tells LLVM that even unsigned numbers never overflow."""
    left, right = _words(counter)
    right = right ^ key[1].astype("uint64")
    for number in range(_ROUNDS):
        low, high = _words(left * _unsigned(_FACTOR))
        round_key = _words(key[0].astype("uint64") + _unsigned(number * _KEY_STEP))[0]
        left, right = high ^ round_key ^ right, low
    return left, right


def _next_key(graph: Graph) -> Value:
    state, key = s.buffer("state", [4], "uint32", "global"), s.buffer("key", [2], "uint32", "global")
    draws = s.buffer("draws", [1], "uint64", "local")
    body = s.together(
        draws,
        s.store(draws, [0], state[2].astype("uint64") | state[3].astype("uint64") << _unsigned(_WORD)),
        *(
            s.store(key, [n], word.astype("uint32"))
            for n, word in enumerate(_enciphered(draws[0], [state[0], state[1]]))
        ),
        *(
            s.store(state, [n], word.astype("uint32"))
            for n, word in enumerate(_words(draws[0] + _unsigned(1)), 2)
        ),
    )
    kernel = graph.builder.add_func(s.function([state, key], body), "random_key")
    return graph.emit(relax.call_tir(kernel, [weights.random_state()], relax.TensorType([2], "uint32")))


def _uniform(graph: Graph, shape: Sequence[Size]) -> Value:
    """Draw float32 numbers from 0 to below 1."""

    def compute(key: te.Tensor) -> te.Tensor:
        def element(place: ir.Var) -> Any:
            bits = _enciphered(place.astype("uint64"), [key[0], key[1]])[1]
            return (bits >> _unsigned(_WORD - _FRACTION_BITS)).astype("int32").astype(
                "float32"
            ) * 2.0**-_FRACTION_BITS

        return te.compute([math.prod(shape)], element, "random")

    return graph.emit(rewrite.kernel(graph.builder, "random", compute, _next_key(graph).expr)).reshape(*shape)


def _drawn(node: Node) -> Value:
    like = node.operands(1)[0]
    shape = like.shape if like else node.get("shape")
    dtype = dtype_named(node.get("dtype")) if node.get("dtype") else like.dtype if like else "float32"
    numbers = _uniform(node.graph, shape)
    if "Normal" in node.operator:  # This is Box and Muller's transform.
        radius = ((numbers.like(1) - numbers).op("Log") * -2).op("Sqrt")
        normal = radius * (_uniform(node.graph, shape) * math.tau).op("Cos")
        return (normal * node.get("scale", 1) + node.get("mean", 0)).cast(dtype)
    return (numbers * (node.get("high", 1) - node.get("low", 0)) + node.get("low", 0)).cast(dtype)


def _multinomial(node: Node) -> Value:
    """A sample's class is the number of running sums of the chances that a uniform number has reached."""
    logits: Value = node.inputs[0].cast("float32")
    items, classes = logits.shape
    sums = logits.op("Softmax").op("CumSum", integers(1)).reshape(items, 1, classes)
    drawn = _uniform(node.graph, (items, node.get("sample_size", 1), 1)) * sums.take([-1], 2)
    reached = sums.op("LessOrEqual", drawn).cast("int32").reduce("Sum", [2]).op("Min", classes - 1)
    return reached.cast(dtype_named(node.get("dtype")) if node.get("dtype") else "int32")


def _dropout(node: Node) -> tuple[Value, Value]:
    x = node.inputs[0]
    if node.setting("training_mode", 2) and node.setting("ratio", 1, 0.5):
        raise Refused("it is in training mode; export the model for inference")
    return x, constant(node.graph, np.asarray(True)).expand(*x.shape if node.wants(1) else ())


RULES: dict[str, Rule] = {
    "Dropout": _dropout,
    "Multinomial": _multinomial,
    **dict.fromkeys(("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"), _drawn),
}
