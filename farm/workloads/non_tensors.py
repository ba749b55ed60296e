"""Gives a model that takes strings, or returns strings, maps or sequences, inputs and outputs of numbers.

A string travels as its place in a table, which a node added at the model's edge looks up. A map or a
sequence is still computed, and the tensor behind it is returned in its place.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np
import onnx

from farm.core.errors import InputError
from farm.core.runs.artifact import NUMBERS_AT_ITS_EDGES
from farm.core.runs.model_file import Reading
from farm.workloads import onnx_file
from farm.workloads.precision.editing import Writer
from farm.workloads.tensors import Array

_ML = "ai.onnx.ml"
_STRING = onnx.TensorProto.STRING
_ANY_WORDS = [b"one", b"two", b"three"]


def has_any(graph: onnx.GraphProto) -> bool:
    return any(_is_text(value) or _is_container(value) for value in (*graph.input, *graph.output))


def wrapped(model: onnx.ModelProto, given: Mapping[str, Array]) -> Reading:
    """Change the model in place. `given` holds the user's own inputs."""
    graph, writer, numbered = model.graph, Writer(model), {}
    nodes = list(graph.node)
    known = {word for part in onnx_file.graphs(graph) for word in _strings([*part.node], part.initializer)}
    del graph.node[:]
    for value in filter(_is_text, graph.input):
        words = _first_strings(nodes, value.name) or _ANY_WORDS
        if value.name in given:
            if given[value.name].dtype.kind not in "US":
                raise InputError(f'input "{value.name}" takes strings, not {given[value.name].dtype}')
            own, places = np.unique(given[value.name].astype(str), return_inverse=True)
            words, numbered[value.name] = (
                [word.encode() for word in own],
                places.reshape(given[value.name].shape),
            )
        known.update(words)
        text = writer.add(graph, "Gather", np.array(words, object), value.name)
        for node in nodes:
            for each in (
                node,
                *(n for a in node.attribute for part in onnx_file.graphs(a.g) for n in part.node),
            ):
                each.input[:] = [text if name == value.name else name for name in each.input]
        value.type.tensor_type.elem_type = onnx.TensorProto.INT64
    graph.node.extend(nodes)
    for value in graph.output:
        if _is_text(value) or _is_container(value):
            value.CopyFrom(onnx.ValueInfoProto(name=_in_numbers(model, writer, value, sorted(known))))
    return Reading(model, numbered=numbered, only_onnxruntime=True, warnings=(NUMBERS_AT_ITS_EDGES,))


def _in_numbers(
    model: onnx.ModelProto, writer: Writer, value: onnx.ValueInfoProto, words: list[bytes]
) -> str:
    graph, name, kind = model.graph, value.name, value.type
    makers = {output: node for node in graph.node for output in node.output}
    while name in makers and makers[name].op_type == "Identity":
        name = makers[name].input[0]
    if name in makers and makers[name].op_type == "ZipMap":
        return writer.add(graph, "Identity", makers[name].input[0])
    if kind.HasField("sequence_type") and kind.sequence_type.elem_type.HasField("tensor_type"):
        name, kind = writer.add(graph, "SequenceAt", name, np.array(-1)), kind.sequence_type.elem_type
    if not kind.HasField("tensor_type"):
        raise InputError(f'its output "{value.name}" is no tensor; export it with tensors only')
    if kind.tensor_type.elem_type != _STRING:
        return name
    if all(used.domain != _ML for used in model.opset_import):
        model.opset_import.add(domain=_ML, version=1)
    words = words or _ANY_WORDS
    places = list(range(len(words)))
    return writer.add(graph, "CategoryMapper", name, domain=_ML, cats_strings=words, cats_int64s=places)


def _first_strings(nodes: Iterable[onnx.NodeProto], name: str) -> list[bytes]:
    """Return the strings that the first node after an input knows, such as an encoder's categories."""
    reached = {name}
    for node in nodes:
        if not reached.isdisjoint(node.input):
            if node.domain == _ML or node.op_type == "TfIdfVectorizer":
                return list(dict.fromkeys(_strings([node], ())))
            reached.update(node.output)
    return []


def _strings(nodes: list[onnx.NodeProto], tensors: Iterable[onnx.TensorProto]) -> list[bytes]:
    attributes = [attribute for node in nodes for attribute in node.attribute]
    held = (*tensors, *(attribute.t for attribute in attributes))
    return [
        *(w for each in attributes for w in each.strings),
        *(w for each in held for w in each.string_data),
    ]


def _is_text(value: onnx.ValueInfoProto) -> bool:
    return bool(value.type.tensor_type.elem_type == _STRING)


def _is_container(value: onnx.ValueInfoProto) -> bool:
    return value.type.WhichOneof("value") not in ("tensor_type", None)
