"""TVM's own converters, one node at a time."""

from __future__ import annotations

import functools
from typing import Any

from tvm import ir, relax
from tvm.relax.frontend.onnx import onnx_frontend

from farm.compiler.frontend.onnx_graph.values import Node

BY_DEFINITION = frozenset(
    {
        "Attention",  # TVM has Microsoft's operator under this name.
        *("AffineGrid", "GroupNormalization", "MeanVarianceNormalization"),
        *("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceSumSquare", "Selu", "Shrink"),
    }
)
"""Operators whose definitions are right in more cases than TVM's converters."""


@functools.cache
def _converters() -> dict[str, Any]:
    return dict(onnx_frontend._get_convert_map())


def knows(node: Node) -> bool:
    """TVM itself goes by the name, whatever the domain."""
    return not node.domain and node.operator in _converters() and node.operator != "Attention"


def convert(node: Node) -> list[relax.Expr]:
    builder = node.graph.builder
    attributes = {name: _encoded(value) for name, value in node.attributes.items() if value != []}
    attributes["tvm_custom"] = {"name": node.name, "num_outputs": len(node.wanted)}
    inputs = onnx_frontend.onnx_input(value and value.expr for value in node.inputs)
    converter = _converters()[node.operator].get_converter(node.opset)
    result = builder.normalize(converter(builder, inputs, attributes, [{}, {}]))
    if isinstance(result, relax.Tuple):
        return list(result.fields)
    if isinstance(result.ty, ir.TupleType):
        whole = builder.emit(result)
        return [relax.TupleGetItem(whole, index) for index in range(len(result.ty.fields))]
    return [result]


def _encoded(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_encoded, value))
    return value.encode() if isinstance(value, str) else value
