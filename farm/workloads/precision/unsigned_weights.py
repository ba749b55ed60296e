"""Gives onnxruntime a model's signed 8-bit weights as unsigned ones, which stand for the same numbers.

On x86 without VNNI its products of unsigned and signed bytes saturate. Its own setting for this conversion,
`session.x64quantprecision`, fails on weights that are shared, and crashes on some that have no zero point.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx

from farm.workloads import mapping, onnx_file, onnx_weights
from farm.workloads.precision.editing import Writer

_PRODUCTS = {
    **dict.fromkeys(("MatMulInteger", "ConvInteger"), ((1, 3),)),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QGemm"), ((3, 5),)),
    "DynamicQuantizeMatMul": ((1, 3),),
    "MatMulIntegerToFloat": ((1, 5),),
    "QAttention": ((1, 7),),
    "DynamicQuantizeLSTM": ((1, 9), (2, 11)),
}
"""These are the numbers of the inputs that hold weights and their zero point."""
_ZERO_OF_INPUT = {"MatMulIntegerToFloat": 4, "QAttention": 6}
_HALF_RANGE = 128
SAFE_WEIGHT = 64
"""Two products of such a weight and a byte still fit in 16 bits."""
_BYTE = onnx.TensorProto.INT8


def convert(model: onnx.ModelProto, folder: Path, also_dequantized: bool) -> bool:
    """Add nodes that onnxruntime folds when it loads the model, and return whether there were any.

    `folder` holds the model's external data.
    """
    graphs = list(onnx_file.graphs(model.graph))
    places = _PRODUCTS | ({"DequantizeLinear": ((0, 2),)} if also_dequantized else {})
    if not any(node.op_type in places for graph in graphs for node in graph.node):
        return False
    constants = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
    signed = {value.name for value in model.graph.input if value.type.tensor_type.elem_type == _BYTE}
    fixed = set(constants)
    for node in (node for graph in graphs for node in graph.node):
        if node.op_type == "Constant":
            constants[node.output[0]] = node.attribute[0].t
        if fixed.issuperset(filter(None, node.input)):
            fixed.update(node.output)
    signed.update(name for name, tensor in constants.items() if tensor.data_type == _BYTE)
    transposed = {node.input[0] for graph in graphs for node in graph.node if node.op_type == "Transpose"}

    def can_saturate(node: onnx.NodeProto, place: int, zero: int) -> bool:
        name, own_zero = node.input[place], node.input[_ZERO_OF_INPUT.get(node.op_type, 2) :][:1]
        if signed.isdisjoint([name, *node.input[zero : zero + 1]]):
            return False
        if node.op_type == "DequantizeLinear" and name not in fixed:
            return False
        is_by_channel = node.input[1] in constants and any(size > 1 for size in constants[node.input[1]].dims)
        if node.output[0] in transposed and is_by_channel and not any(node.input[zero:]):
            return False  # It multiplies these in floats. Given a zero point, it would mistake their axis.
        if node.op_type != "DequantizeLinear" and not signed.isdisjoint([node.input[0], *own_zero]):
            return False  # It has no kernel for a signed input and unsigned weights.
        if name not in constants:
            return True
        mapping.release()
        weights = onnx_weights.array(constants[name], folder)
        return bool(weights.size and max(-int(weights.min()), int(weights.max())) > SAFE_WEIGHT)

    writer, changed = Writer(model), False
    for graph in reversed(graphs):  # A graph's nodes are copied, so those nested in them go first.
        nodes = list(graph.node)
        del graph.node[:]
        for node in nodes:
            for place, zero in places.get(node.op_type, ()):
                if can_saturate(node, place, zero):
                    _shift(writer, graph, node, place, zero)
                    changed = True
            graph.node.append(node)
    return changed


def _shift(writer: Writer, graph: onnx.GraphProto, node: onnx.NodeProto, place: int, zero: int) -> None:
    def shifted(name: str) -> str:
        wide = writer.add(graph, "Cast", name, to=onnx.TensorProto.INT32)
        moved = writer.add(graph, "Add", wide, np.asarray(_HALF_RANGE, np.int32))
        return writer.add(graph, "Cast", moved, to=onnx.TensorProto.UINT8)

    node.input.extend([""] * (zero + 1 - len(node.input)))
    node.input[place], middle = shifted(node.input[place]), np.asarray(_HALF_RANGE, np.uint8)
    if node.input[zero]:
        node.input[zero] = shifted(node.input[zero])
    elif node.op_type == "DequantizeLinear":
        node.input[zero] = writer.add(graph, "Expand", middle, writer.add(graph, "Shape", node.input[1]))
    else:
        node.input[zero] = writer.constant(middle)
