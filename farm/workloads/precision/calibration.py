"""Measures the ranges of a model's tensors on samples, also inside its branches and loops."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import onnx

from farm.workloads import onnx_runtime
from farm.workloads.precision.editing import Writer, bodies, defined_in
from farm.workloads.tensors import Array

Range = tuple[float, float]

_OPSET_WITH_AXES_AS_INPUT = 18


def ranges(path: Path, names: Collection[str], samples: Sequence[Sequence[Array]]) -> dict[str, Range]:
    """Return the mean of the samples' ranges for each tensor that had a finite one in some sample.

    No two tensors of the model may share a name.
    """
    model = onnx.load(path, load_external_data=False)
    writer = Writer(model)
    order, ends = _measure(writer, model.graph, names)
    del model.graph.output[:]
    model.graph.output.append(_declared(ends, order))
    (measuring := path.with_name("measuring.onnx")).write_bytes(model.SerializeToString())
    inputs = [value.name for value in model.graph.input]
    run = onnx_runtime.runner(measuring)
    seen = np.array([run(dict(zip(inputs, sample, strict=True)))[0] for sample in samples], np.float64)
    found = {}
    for name, pairs in zip(order, seen.reshape(len(samples), -1, 2).swapaxes(0, 1), strict=True):
        if len(finite := pairs[np.isfinite(pairs).all(1)]):
            found[name] = (-float(finite[:, 0].mean()), float(finite[:, 1].mean()))
    return found


def _measure(writer: Writer, graph: onnx.GraphProto, names: Collection[str]) -> tuple[list[str], str]:
    """Add a vector with the negated least and the greatest value of each tensor, and return their order.

    Both grow as more is seen, so minus infinity stands for a tensor that was not computed.
    """
    order = [name for name in defined_in(graph) if name in names]
    parts = []
    for name in order:
        low = writer.add(graph, "Neg", writer.add(graph, "ReduceMin", name, keepdims=0))
        for end in (low, writer.add(graph, "ReduceMax", name, keepdims=0)):
            parts.append(writer.add(graph, "Reshape", end, np.array([1])))
    for node in [node for node in graph.node if node.op_type in ("If", "Loop", "Scan")]:
        inner = [(body, *_measure(writer, body, names)) for body in bodies(node)]
        if not (within := [name for _, own, _ in inner for name in own]):
            continue
        for body, _, _ in inner:
            pieces = [ends if other is body else _unseen(own) for other, own, ends in inner if own]
            body.output.append(_declared(writer.add(body, "Concat", *pieces, axis=0), within))
        node.output.append(result := writer.name())
        parts.append(result if node.op_type == "If" else _of_all_rounds(writer, graph, node, within))
        order += within
    return order, writer.add(graph, "Concat", *parts, axis=0) if parts else ""


def _of_all_rounds(writer: Writer, graph: onnx.GraphProto, loop: onnx.NodeProto, names: Sequence[str]) -> str:
    for attribute in loop.attribute:
        if attribute.name in ("scan_output_axes", "scan_output_directions"):
            attribute.ints.append(0)
    rounds = writer.add(graph, "Concat", loop.output[-1], _unseen(names)[None], axis=0)
    if writer.opset < _OPSET_WITH_AXES_AS_INPUT:
        return writer.add(graph, "ReduceMax", rounds, axes=[0], keepdims=0)
    return writer.add(graph, "ReduceMax", rounds, np.array([0]), keepdims=0)


def _unseen(names: Sequence[str]) -> Array:
    return np.full(2 * len(names), -np.inf, np.float32)


def _declared(vector: str, names: Sequence[str]) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(vector, onnx.TensorProto.FLOAT, [2 * len(names)])
