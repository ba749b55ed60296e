"""Computes single nodes while importing: to fold constants, and to learn sizes that depend on the data."""

from __future__ import annotations

from collections.abc import Sequence

import onnx

from farm.compiler.frontend.onnx_graph.values import Node, Refused, Value
from farm.core.errors import BuildFailed
from farm.workloads import mapping, onnx_runtime
from farm.workloads.onnx_file import NEWEST_IR
from farm.workloads.tensors import Array


def evaluate(node: Node, inputs: Sequence[Array | None]) -> list[Array | None]:
    proto = node.proto()
    feeds = {name: array for name, array in zip(proto.input, inputs, strict=True) if array is not None}
    declared = [
        onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for name, a in feeds.items()
    ]
    names = list(filter(None, proto.output))
    graph = onnx.helper.make_graph([proto], "node", declared, [onnx.ValueInfoProto(name=n) for n in names])
    opsets = [onnx.helper.make_opsetid(*used) for used in node.opsets.items() if used[0] in ("", node.domain)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=NEWEST_IR)
    try:
        outputs = onnx_runtime.outputs(model, feeds)
    except (onnx_runtime.CannotLoad, BuildFailed) as refusal:
        try:
            outputs = onnx_runtime.outputs_by_definition(model, feeds)
        except onnx_runtime.CannotLoad:
            raise refusal from None
    found = dict(zip(names, map(mapping.spilled, outputs), strict=True))
    return [found.get(name) for name in proto.output]


def sample(value: Value) -> Array:
    """Without recursion, since a model is deeper than Python's stack."""
    pending = [value]
    done: dict[Node, list[Array | None]] = {}
    while pending:
        top = pending[-1]
        if _held(top) is not None:
            pending.pop()
            continue
        if top.source is None:
            raise Refused("its sizes depend on values that cannot be computed while compiling")
        node, output = top.source
        if missing := [each for each in node.inputs if each is not None and _held(each) is None]:
            pending += missing
            continue
        if node not in done:
            done[node] = evaluate(node, [None if each is None else _held(each) for each in node.inputs])
        top.sample = done[node][output]
    found = _held(value)
    assert found is not None
    return found


def _held(value: Value) -> Array | None:
    return value.sample if value.known is None else value.known
