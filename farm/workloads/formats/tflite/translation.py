"""Translates a TFLite model into ONNX, operator by operator.

Each tensor keeps its name, its type and its layout. A quantised operator lies between DequantizeLinear and
QuantizeLinear, and one that only moves data works on the integers. Sizes come from the inputs, not from those
that the file stores for its inner tensors, so a size that is open stays open.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema

from farm.core.errors import InputError, Unsupported
from farm.core.runs.stages import sentence
from farm.workloads.formats.tflite import file, operators
from farm.workloads.formats.tflite.file import numbers, text
from farm.workloads.formats.tflite.graph import Graph, Value
from farm.workloads.formats.tflite.layer import Layer, Output, Scales, Stored
from farm.workloads.onnx_file import REFERENCE_ERROR
from farm.workloads.tensors import DTYPES


def inputs_alone(model: Any) -> onnx.ModelProto:
    """Return a model that only declares the inputs and outputs, and whether it is quantised."""
    declared, main = _Translation(model).written(), model.subgraphs[0]
    declared.graph.output.extend(onnx.ValueInfoProto(name=text(main.tensors[n].name)) for n in main.outputs)
    if any(_scales(tensor) for graph in model.subgraphs for tensor in graph.tensors):
        declared.metadata_props.add(key=REFERENCE_ERROR)
    return declared


def to_onnx(model: Any) -> onnx.ModelProto:
    """Return the translation, or raise `Unsupported` with the operator that has none."""
    translation, main = _Translation(model), model.subgraphs[0]
    body = translation.graph.body
    given = [
        Stored(value, _scales(main.tensors[n])) for value, n in zip(body.inputs, main.inputs, strict=True)
    ]
    outputs: list[Value] = []
    for result, number in zip(translation.call(0, given), main.outputs, strict=True):
        value, name = result.value, text(main.tensors[number].name) or "output"
        if result.imaginary:
            raise Unsupported(f'its output "{name}" is complex')
        if value.known is not None or value in (*body.inputs, *outputs) or value.name != name:
            value = value.op("Identity")
            value.name = translation.graph.unique(name)
        outputs.append(value)
    body.outputs = outputs
    return translation.written()


class _Translation:
    def __init__(self, model: Any) -> None:
        self.graph, self._model = Graph(), model
        self._declared = [model.subgraphs[0].tensors[number] for number in model.subgraphs[0].inputs]
        for tensor in self._declared:
            if (kind := file.type_name(tensor)) not in DTYPES:
                name = text(tensor.name)
                raise InputError(f'input "{name}" is {kind}; only tensors of plain numbers can be fed')
        self.graph.body.inputs = [
            Value(
                self.graph,
                file.dtype_of(tensor),
                file.sizes_of(tensor),
                name=self.graph.unique(text(tensor.name) or "input"),
            )
            for tensor in self._declared
        ]

    def written(self) -> onnx.ModelProto:
        """Return the model, with a name for each open size of an input."""
        model, inputs = self.graph.model(), self.graph.body.inputs
        batches = sum(value.rank > 1 and value.sizes[0] is None for value in inputs)
        for declared, value in zip(model.graph.input, inputs, strict=True):
            stem = re.sub(r"\W|^(?=\d)", "_", value.name, flags=re.ASCII)
            for axis, dimension in enumerate(declared.type.tensor_type.shape.dim):
                if value.sizes[axis] is None:
                    own = f"{stem}_{'length' if value.rank == 1 else axis}"
                    dimension.dim_param = "batch" if not axis and value.rank > 1 and batches == 1 else own
        return model

    def call(self, number: int, inputs: Sequence[Stored]) -> list[Stored]:
        source, outer = self._model.subgraphs[number], self.graph.title
        held = dict(zip(source.inputs, inputs, strict=True))

        given_out = set(source.outputs)
        for operator in reversed(source.operators):
            if file.kind_of(self._model, operator) in {*operators.MOVES, "CAST"} and given_out & {
                *operator.outputs
            }:
                given_out.update(operator.inputs)

        def stored(place: int) -> Stored:
            if place not in held:
                held[place] = self._constant(source, source.tensors[place])
            return held[place]

        for place, operator in enumerate(source.operators):
            kind = file.kind_of(self._model, operator)
            self.graph.title = f"{outer}{'/' * bool(outer)}{kind}_{place}"
            try:
                given = [None if each < 0 else stored(each) for each in operator.inputs]
                results = self._translated(kind, operator, given, source, given_out)
                held.update(zip(operator.outputs, results, strict=True))
            except MemoryError:
                raise
            except Exception as error:  # A file can break any assumption, and ONNX's inference checks many.
                where = f"node {place} ({kind})" + (f" of subgraph {number}" if number else "")
                cause = str(error) if isinstance(error, Unsupported) else sentence(error)
                raise Unsupported(cause if cause.startswith("node ") else f"{where}: {cause}") from error
        self.graph.title = outer
        return list(map(stored, source.outputs))

    def _translated(
        self, kind: str, operator: Any, given: list[Stored | None], source: Any, given_out: set[int]
    ) -> list[Stored]:
        if kind not in operators.RULES:
            raise Unsupported("the farm has no translation for this operator")
        tensors = [source.tensors[number] for number in operator.outputs]
        outputs = [
            Output(file.dtype_of(tensor), _scales(tensor), tensor, number in given_out)
            for tensor, number in zip(tensors, operator.outputs, strict=True)
        ]
        sources = [source.tensors[number] for number in operator.inputs]
        layer = Layer(self.graph, kind, operator, given, sources, outputs, self.call, self._model)
        if kind in operators.MOVES and any(each and each.imaginary for each in given):
            real, imaginary = (
                _results(replace(layer, inputs=[each and _part(each, second) for each in given]))
                for second in (False, True)
            )
            return [Stored(a.value, imaginary=b.value) for a, b in zip(real, imaginary, strict=True)]
        results = _results(layer)
        for value, tensor in zip((each.value for each in results), tensors, strict=True):
            if not value.name and tensor.name:
                value.name = self.graph.unique(text(tensor.name))
            if value.shape is None:
                value.shape = (None,) * len(file.sizes_of(tensor))
        return results

    def _constant(self, source: Any, tensor: Any) -> Stored:
        if (values := file.constant_of(self._model, tensor)) is None:
            if 0 not in (shape := numbers(tensor.shape)):
                raise Unsupported(f'nothing computes its tensor "{text(tensor.name)}"')
            values = np.empty(shape, file.dtype_of(tensor))
        if values.dtype.kind == "c":
            return Stored(self.graph.constant(values.real), imaginary=self.graph.constant(values.imag))
        blocks = tensor.quantization and tensor.quantization.details
        if isinstance(blocks, schema.BlockwiseQuantizationT):
            scale, zero = (
                0 if n < 0 else np.asarray(file.constant_of(self._model, source.tensors[n])).reshape(-1, 1)
                for n in (blocks.scales, blocks.zeroPoints)
            )
            real = (values.reshape(-1, blocks.blockSize).astype(np.float32) - zero) * scale
            weights = self.graph.constant(real.astype(np.float32).reshape(values.shape))
            return Stored(weights, was_quantized=True)
        if blocks:
            raise Unsupported(f'tensor "{text(tensor.name)}" has a kind of scales that is not known')
        value = self.graph.constant(values)
        value.name = self.graph.unique(text(tensor.name) or "constant")
        return Stored(value, _scales(tensor))


def _results(layer: Layer) -> list[Stored]:
    returned = operators.RULES[layer.kind](layer)
    listed = [returned] if isinstance(returned, Value | Stored) else returned
    return [
        each if isinstance(each, Stored) else Stored(output.store(each), output.scales)
        for each, output in zip(listed, layer.outputs, strict=True)
    ]


def _part(stored: Stored, second: bool) -> Stored:
    return Stored(stored.imaginary if second else stored.value) if stored.imaginary else stored


def _scales(tensor: Any) -> Scales | None:
    given = tensor.quantization
    if not given or given.scale is None or not np.any(given.scale) or "int" not in file.type_name(tensor):
        return None
    scale = np.asarray(given.scale, np.float32)
    zero = np.broadcast_to(numbers(given.zeroPoint)[: len(scale)] or 0, scale.shape)
    if len(scale) == 1:
        return Scales(scale.reshape(()), zero.reshape(()))
    return Scales(scale, zero, given.quantizedDimension)
