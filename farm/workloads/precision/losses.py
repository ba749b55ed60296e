"""What each layer of a float model loses when it alone takes rounded inputs and weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx

from farm.core.runs.artifact import LayerLoss
from farm.core.runs.workload import Compute
from farm.workloads.precision import noise, quantizing
from farm.workloads.precision.editing import PRODUCTS, Editor
from farm.workloads.tensors import Array

MOST_SAMPLES = 8
_WORST_DB = -99.0


def by_layer(
    model: Path, compute: Compute, calibrating: Sequence[Sequence[Array]], samples: Sequence[Sequence[Array]]
) -> tuple[LayerLoss, ...]:
    """The worst first. Each layer is run twice side by side, and the model returns only sums of squares."""
    path = quantizing.prepared(model)
    editor = Editor(path)
    quantized = _Quantized(quantizing.quantized(path, calibrating)) if compute == Compute.INT8 else None
    layers, totals = [], []
    for node in editor.nodes:
        editor.keep(node)
        if node.op_type not in PRODUCTS or not editor.is_float32(node.output[0]):
            continue
        twin = onnx.NodeProto(
            op_type=node.op_type, domain=node.domain, input=node.input, attribute=node.attribute
        )
        for place, value in enumerate(node.input[:2]):
            twin.input[place] = (
                quantized.operand(editor, node, place) if quantized else editor.rounded(value, compute)
            )
        twin.output.append(editor.name())
        editor.keep(twin)
        error = editor.add("Sub", twin.output[0], node.output[0])
        totals += [editor.add("ReduceSumSquare", each, keepdims=0) for each in (node.output[0], error)]
        layers.append(node)
    if not layers:
        return ()
    del editor.model.graph.output[:]
    editor.model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in totals)
    run = noise.onnx_run(editor.saved())
    powers = np.sum([run(sample) for sample in samples[:MOST_SAMPLES]], axis=0, dtype=np.float64)
    found = [
        LayerLoss(
            node.name, node.op_type, 10 * math.log10(signal / error) if signal / error > 0 else _WORST_DB
        )
        for node, (signal, error) in zip(layers, powers.reshape(-1, 2).tolist(), strict=True)
        if error
    ]
    return tuple(sorted(found, key=lambda loss: loss.sqnr_db))


class _Quantized:
    """The quantiser keeps the names of nodes, by which their rounding is found and copied."""

    def __init__(self, path: Path) -> None:
        graph = onnx.load(path).graph
        self._nodes = {node.name: node for node in graph.node}
        self._sources = {node.output[0]: node for node in graph.node if node.op_type == "DequantizeLinear"}
        self._arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}

    def operand(self, editor: Editor, node: onnx.NodeProto, place: int) -> str:
        own: str = node.input[place]
        if (source := self._sources.get(self._nodes[node.name].input[place])) is None:
            return own
        parameters = [self._arrays[name] for name in source.input[1:]]
        axis = {each.name: each.i for each in source.attribute}
        narrow = editor.add("QuantizeLinear", own, *parameters, **axis)
        return editor.add("DequantizeLinear", narrow, *parameters, **axis)
