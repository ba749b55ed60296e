"""Adds nodes to an ONNX graph."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from farm.workloads.tensors import Array

PRODUCTS = frozenset(
    {"Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum", "LSTM", "GRU", "RNN"}
    | {"Attention", "MultiHeadAttention", "GroupQueryAttention", "FusedConv", "FusedGemm", "FusedMatMul"}
)


class Editor:
    """Takes the nodes out of a model, to be put back in order with others between them."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.model = onnx.load(path, load_external_data=False)
        self.weights = {tensor.name: tensor for tensor in self.model.graph.initializer}
        inferred = onnx.shape_inference.infer_shapes(self.model).graph
        self.types = {name: tensor.data_type for name, tensor in self.weights.items()} | {
            value.name: value.type.tensor_type.elem_type
            for value in (*inferred.input, *inferred.value_info, *inferred.output)
        }
        self.nodes = list(inferred.node)
        del self.model.graph.node[:]
        self._numbers = itertools.count()

    def name(self) -> str:
        return f"farm.added.{next(self._numbers)}"

    def keep(self, node: onnx.NodeProto) -> None:
        self.model.graph.node.append(node)

    def add(self, operator: str, *inputs: str | Array, output: str = "", **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        output = output or self.name()
        self.keep(onnx.helper.make_node(operator, names, [output], **attributes))
        return output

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

    def _constant(self, array: Array) -> str:
        return self.add("Constant", value=onnx.numpy_helper.from_array(np.asarray(array)))


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)
