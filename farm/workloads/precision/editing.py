"""Edits ONNX graphs."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from farm.core.runs.layers import ADDED
from farm.workloads import onnx_file
from farm.workloads.tensors import Array

_OPSET_WITH_AXES_AS_INPUT = 18
PRODUCTS = frozenset(
    {"Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum", "LSTM", "GRU", "RNN"}
    | {"Attention", "MultiHeadAttention", "GroupQueryAttention", "FusedConv", "FusedGemm", "FusedMatMul"}
)


class Writer:
    """Appends nodes to any graph of a model, under names that the model does not use."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model, self._unused = model, unused_names(model)
        self.opset = onnx_file.opset(model)

    def name(self) -> str:
        return next(self._unused)

    def constant(self, array: Array) -> str:
        self._model.graph.initializer.append(onnx.numpy_helper.from_array(array, name := self.name()))
        return name

    def add(
        self, graph: onnx.GraphProto, operator: str, *inputs: str | Array, output: str = "", **attributes: Any
    ) -> str:
        names = [each if isinstance(each, str) else self.constant(np.asarray(each)) for each in inputs]
        output = output or self.name()
        graph.node.append(onnx.helper.make_node(operator, names, [output], self.name(), **attributes))
        return output

    def reduced(
        self, graph: onnx.GraphProto, kind: str, value: str, axes: list[int], keepdims: int = 0
    ) -> str:
        if self.opset < _OPSET_WITH_AXES_AS_INPUT:
            return self.add(graph, kind, value, axes=axes, keepdims=keepdims)
        return self.add(graph, kind, value, np.array(axes), keepdims=keepdims)


class Editor:
    """Takes the nodes out of a model, to be put back in order with others between them."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.model = onnx.load(path, load_external_data=False)
        name_uniquely(self.model)
        self.seeds = itertools.count()
        inferred = onnx.shape_inference.infer_shapes(self.model).graph
        parts = list(onnx_file.graphs(inferred))
        self.weights = {tensor.name: tensor for part in parts for tensor in part.initializer}
        self.types = {name: tensor.data_type for name, tensor in self.weights.items()} | {
            value.name: value.type.tensor_type.elem_type
            for part in parts
            for value in (*part.input, *part.value_info, *part.output)
        }
        self.nodes = list(inferred.node)
        self._writer = Writer(self.model)
        self._graph = self.model.graph
        del self._graph.node[:]

    def walk(self, nodes: Sequence[onnx.NodeProto] | None = None) -> Iterator[onnx.NodeProto]:
        """Yield the nodes at any depth. Meanwhile, what is kept or added goes into that node's own graph."""
        for node in self.nodes if nodes is None else nodes:
            for body in bodies(node):
                outer, self._graph, inner = self._graph, body, list(body.node)
                del body.node[:]
                yield from self.walk(inner)
                self._graph = outer
            yield node

    def name(self) -> str:
        return self._writer.name()

    def keep(self, node: onnx.NodeProto) -> None:
        self._graph.node.append(node)

    def add(self, operator: str, *inputs: str | Array, output: str = "", **attributes: Any) -> str:
        return self._writer.add(self._graph, operator, *inputs, output=output, **attributes)

    def largest_of_rows(self, value: str) -> str:
        return self._writer.reduced(self._graph, "ReduceMax", value, [-1], keepdims=1)

    def rounded(self, value: str, compute: str) -> str:
        """To a 16-bit type, and back to float32."""
        narrow = self.add("Cast", value, to=getattr(onnx.TensorProto, compute.upper()))
        return self.add("Cast", narrow, to=onnx.TensorProto.FLOAT)

    def is_float32(self, value: str) -> bool:
        return self.types.get(value) == onnx.TensorProto.FLOAT

    def saved(self) -> Path:
        """Beside the model, whose files of weights it shares."""
        path = self._path.with_name("edited.onnx")
        path.write_bytes(self.model.SerializeToString())
        return path


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for body in bodies(node):
            yield from all_nodes(body)


def bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def defined_in(graph: onnx.GraphProto) -> list[str]:
    """Return the names of a graph's own tensors, without those of the graphs nested in it."""
    given = [value.name for value in (*graph.input, *graph.initializer)]
    return list(dict.fromkeys([*given, *(name for node in graph.node for name in node.output if name)]))


def unused_names(model: onnx.ModelProto) -> Iterator[str]:
    taken = {name for graph in onnx_file.graphs(model.graph) for name in defined_in(graph)}
    taken.update(node.name for node in all_nodes(model.graph))
    return (name for number in itertools.count() if (name := f"{ADDED}{number}") not in taken)


def name_uniquely(model: onnx.ModelProto) -> None:
    """Give each node a name of its own, and each tensor too, since two branches may use the same one."""
    unused = unused_names(model)
    nodes, seen = list(all_nodes(model.graph)), set()
    own = {node.name for node in nodes}
    for number, node in enumerate(nodes):
        if not node.name or node.name in seen:
            plain = f"{node.op_type}_{number}"
            node.name = next(unused) if plain in own else plain
        seen.add(node.name)
    tensors: set[str] = set()

    def rename(graph: onnx.GraphProto, outer: Mapping[str, str]) -> None:
        names = {**outer, **{name: next(unused) if name in tensors else name for name in defined_in(graph)}}
        tensors.update(names.values())
        for value in (*graph.input, *graph.initializer, *graph.value_info, *graph.output):
            value.name = names.get(value.name, value.name)
        for node in graph.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
            for body in bodies(node):
                rename(body, names)

    rename(model.graph, {})


def drop_unread(graph: onnx.GraphProto) -> None:
    """Remove the weights that nothing reads."""
    read = set(onnx_file.reads(graph))
    for part in onnx_file.graphs(graph):
        for place in reversed(range(len(part.initializer))):
            if part.initializer[place].name not in read:
                del part.initializer[place]
