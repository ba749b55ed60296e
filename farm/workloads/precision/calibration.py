"""Measures the ranges of a model's tensors on samples, also inside its branches and loops."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from farm.workloads import onnx_runtime
from farm.workloads.precision.editing import Writer, bodies, defined_in
from farm.workloads.tensors import Array

Range = tuple[float, float]


@dataclass(frozen=True)
class Calibration:
    """A tensor is absent from it unless some sample gave it finite values."""

    ranges: Mapping[str, Range]
    ends: Mapping[str, Array]
    """The least and the greatest values by sample and channel, in the shape [samples, 2, channels]."""


def range_of(ends: Array) -> Range:
    """Return the whole range. Once channels are even, one that clipped outliers would clip all of them."""
    return float(ends.min()), float(ends.max())


def measured(
    path: Path,
    names: Collection[str],
    by_channel: Mapping[str, int | None],
    samples: Sequence[Sequence[Array]],
) -> Calibration:
    """Measure the ranges of `names`, and the channels of `by_channel`, as `equalizing.channels` gives those.

    No two tensors of the model may share a name.
    """
    model = onnx.load(path, load_external_data=False)
    writer, graph = Writer(model), model.graph
    order, ends = _measure(writer, graph, names)
    del graph.output[:]
    graph.output.append(_declared(ends, order))
    for name, last in by_channel.items():
        rows = writer.add(graph, "Reshape", name, np.array([-1, last, 1] if last else [0, 0, -1]))
        both = (writer.reduced(graph, kind, rows, [0, 2]) for kind in ("ReduceMin", "ReduceMax"))
        graph.output.append(onnx.ValueInfoProto(name=writer.add(graph, "Concat", *both, axis=0)))
    (measuring := path.with_name("measuring.onnx")).write_bytes(model.SerializeToString())
    inputs, run = [value.name for value in graph.input], onnx_runtime.runner(measuring)
    outputs = [run(dict(zip(inputs, sample, strict=True))) for sample in samples]
    whole, *channels = (np.array(each, np.float64) for each in zip(*outputs, strict=True))
    pairs = (whole.reshape(len(samples), -1, 2) * [-1, 1]).swapaxes(0, 1)
    ranges = {name: range_of(each) for name, each in _finite(order, pairs).items()}
    return Calibration(ranges, _finite(by_channel, channels))


def _finite(names: Iterable[str], seen: Iterable[Array]) -> dict[str, Array]:
    """Return each tensor's ends, without the samples in which any is not finite."""
    found = {}
    for name, ends in zip(names, seen, strict=True):
        if len(finite := ends[np.isfinite(ends).all(axis=1)]):
            found[name] = finite.reshape(len(finite), 2, -1)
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
    return writer.reduced(graph, "ReduceMax", rounds, [0])


def _unseen(names: Sequence[str]) -> Array:
    return np.full(2 * len(names), -np.inf, np.float32)


def _declared(vector: str, names: Sequence[str]) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(vector, onnx.TensorProto.FLOAT, [2 * len(names)])
