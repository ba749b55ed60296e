"""Random operators. Their numbers are drawn while compiling, so that every call does the same work."""

from __future__ import annotations

import zlib

import numpy as np

from farm.compiler.frontend.onnx_graph.values import Node, Refused, Rule, Value, constant, dtype_named


def _drawn(node: Node) -> Value:
    like = node.operands(1)[0]
    shape = like.shape if like else node.get("shape")
    generator = np.random.default_rng(zlib.crc32(f"{node.name} {node.get('seed')}".encode()))
    if "Normal" in node.operator:
        numbers = generator.normal(node.get("mean", 0), node.get("scale", 1), shape)
    else:
        numbers = generator.uniform(node.get("low", 0), node.get("high", 1), shape)
    node.graph.note_drawn()
    dtype = dtype_named(node.get("dtype")) if node.get("dtype") else like.dtype if like else "float32"
    return constant(node.graph, np.asarray(numbers, dtype))


def _dropout(node: Node) -> tuple[Value, Value]:
    x = node.inputs[0]
    if node.setting("training_mode", 2) and node.setting("ratio", 1, 0.5):
        raise Refused("it is in training mode; export the model for inference")
    return x, constant(node.graph, np.ones(x.shape if node.wants(1) else (), bool))


RULES: dict[str, Rule] = {
    "Dropout": _dropout,
    **dict.fromkeys(("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"), _drawn),
}
