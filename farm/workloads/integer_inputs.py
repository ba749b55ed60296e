"""Which values a generated integer input may have: those of its type if it is data, and few if it is not."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from farm.core.runs.workload import Tensor
from farm.workloads import deciders, onnx_file

Uses = Mapping[str, Sequence[tuple[onnx.NodeProto, int]]]

_KEEP_VALUES = {
    "Cast",
    "Expand",
    "Flatten",
    "Identity",
    "Reshape",
    "Slice",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
}
# These operators take data as their first operand, or as any.
_FIRST = _KEEP_VALUES | {"Gather", "GatherElements", "GatherND", "Pad", "Split", "Tile", "TopK", "MaxPool"}
_FIRST |= {"ReduceMax", "ReduceMin", "Relu", "Sign", "Clip", "Div", "Mod", "BitwiseNot", "Compress", "Unique"}
_ANY = {"Concat", "Where", "Min", "Max", "BitwiseAnd", "BitwiseOr", "BitwiseXor"}
_FIRST_MAY_OVERFLOW = {"Abs", "Neg", "ReduceSum", "ReduceMean", "CumSum"}
_ANY_MAY_OVERFLOW = {"Add", "Sub", "Mul", "MatMul"}
_FINAL = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "ArgMax", "ArgMin", "NonZero", "Shape"}
_FINAL |= {"DequantizeLinear", "ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul", "Size"}
_WIDE_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)
_FEWEST_FOR_DATA = 4
"""Fewer wide integers than this are a length, a step or a flag."""
_MODEST = 1024
"""Sums of products of values below this fit 32 bits, and a float32 still has their sine."""


def values_for(graph: onnx.GraphProto, name: str, tensor: Tensor) -> range:
    """Return values that stay inside every table that the input indexes, and never divide by zero."""
    uses: defaultdict[str, list[tuple[onnx.NodeProto, int]]] = defaultdict(list)
    tables: dict[str, tuple[int, ...]] = {}
    for part in onnx_file.graphs(graph):
        tables |= {weight.name: tuple(weight.dims) for weight in part.initializer}
        for node in part.node:
            if node.op_type == "Constant":
                tables[node.output[0]] = tuple(node.attribute[0].t.dims)
            for place, source in enumerate(node.input):
                uses[source].append((node, place))
    lowest, limits, same = 0, [], [name]
    for value in same:
        for node, place in uses[value]:
            if node.op_type in _KEEP_VALUES and place == 0:
                same.append(node.output[0])
            elif node.op_type in ("Gather", "GatherElements") and place == 1:
                axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 0)
                limits.append(tables[node.input[0]][axis] if tables.get(node.input[0]) else 1)
            elif node.op_type in ("Div", "Mod") and place == 1:
                lowest = 1
    known = np.iinfo(tensor.dtype)
    whole, is_byte = range(int(known.min), int(known.max) + 1), known.bits == 8
    if not (limits or lowest):
        if is_byte:  # Bytes are pixels or quantised values.
            return whole
        may_be_data = uses[name] and math.prod(tensor.shape) >= _FEWEST_FOR_DATA
        if may_be_data and name not in deciders.sizing_inputs(graph):
            return _as_data(name, uses, whole, known.bits > 16)
    limit = min(limits, default=whole.stop if is_byte else 2)
    return range(lowest, max(lowest + 1, min(limit, whole.stop)))


def _as_data(name: str, uses: Uses, whole: range, is_wide: bool) -> range:
    """ONNX does not say what an overflow gives, so values that could cause one stay modest."""
    reached, is_modest = {name: False}, False
    for value in (waiting := [name]):
        for node, place in uses.get(value, ()):
            kind, is_float = node.op_type, reached[value]
            overflows = kind in _ANY_MAY_OVERFLOW or (kind in _FIRST_MAY_OVERFLOW and place == 0)
            if kind in _FINAL:
                continue
            if not (overflows or kind in _ANY or (kind in _FIRST and place == 0)):
                if not is_float:  # It may be an index.
                    return range(2)
                is_modest |= is_wide
                continue
            is_modest |= overflows and not is_float
            if kind == "Cast":
                target = next(attribute.i for attribute in node.attribute if attribute.name == "to")
                is_modest |= target == onnx.TensorProto.FLOAT16 or (is_float and target not in _WIDE_FLOATS)
                is_float = target in (*_WIDE_FLOATS, onnx.TensorProto.FLOAT16)
            if node.output[0] not in reached:
                reached[node.output[0]] = is_float
                waiting.append(node.output[0])
    return range(max(whole.start, -_MODEST), _MODEST) if is_modest else whole
