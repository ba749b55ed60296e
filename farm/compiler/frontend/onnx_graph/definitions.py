"""The body of an operator that ONNX, or the model itself, defines in terms of others."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx

from farm.compiler.frontend.onnx_graph.values import Node
from farm.compiler.sizes import is_open


def standard(node: Node) -> tuple[onnx.FunctionProto, dict[str, Any]] | None:
    """With the defaults of its attributes."""
    try:
        schema: Any = onnx.defs.get_schema(node.operator, node.opset, node.domain)
    except onnx.defs.SchemaError:
        return None
    if schema.has_context_dependent_function:
        version = _nearest(schema.context_dependent_function_opset_versions, node.opset)
        types = [_type(value).SerializeToString() for value in node.inputs]
        body = schema.get_context_dependent_function_with_opset_version(
            version, node.proto().SerializeToString(), types
        )
    elif schema.has_function:
        body = schema.get_function_with_opset_version(_nearest(schema.function_opset_versions, node.opset))
    else:
        return None
    defaults = (each.default_value for each in schema.attributes.values() if each.default_value.type)
    return (onnx.FunctionProto.FromString(body), attributes(defaults, {})) if body else None


def attributes(protos: Iterable[onnx.AttributeProto], callers: Mapping[str, Any]) -> dict[str, Any]:
    """Inside a function, an attribute can stand for one of its caller's."""
    found = {}
    for proto in protos:
        if not proto.ref_attr_name:
            found[proto.name] = _decoded(onnx.helper.get_attribute_value(proto))
        elif proto.ref_attr_name in callers:
            found[proto.name] = callers[proto.ref_attr_name]
    return found


def opsets(used: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain(each.domain): each.version for each in used}


def domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_decoded, value))
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _nearest(versions: list[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _type(value: Any) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    if isinstance(value, list):
        return onnx.helper.make_sequence_type_proto(_type(value[0] if value else None))
    kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(value.dtype))
    return onnx.helper.make_tensor_type_proto(
        kind, [repr(size) if is_open(size) else size for size in value.shape]
    )
