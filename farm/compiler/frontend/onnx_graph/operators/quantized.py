"""Operators on quantised tensors. Their products are summed exactly, in int32."""

from __future__ import annotations

import numpy as np

from farm.compiler.frontend.onnx_graph.values import Node, Refused, Rule, Value, dtype_named
from farm.workloads.tensors import DTYPES


def _spread(node: Node, parameter: Value | None) -> Value | None:
    """A scale or a zero point, for the whole tensor, along an axis, or for blocks of one."""
    x, axis = node.inputs[0], node.get("axis", 1)
    if parameter is None or parameter.size == 1:
        return parameter and parameter.reshape()
    if block := node.get("block_size"):
        return parameter.take(np.arange(x.shape[axis]) // block, axis)
    return parameter.along(axis, x.rank)


def _centred(x: Value, zero: Value | None) -> Value:
    return x.cast("int32") - (zero and zero.cast("int32"))


def _rounded(scaled: Value, zero: Value | None, dtype: str) -> Value:
    if dtype not in DTYPES or "int" not in dtype:
        raise Refused(f"the farm does not quantise to {dtype}")
    limits = np.iinfo(dtype)
    shifted = scaled.cast("float32").op("Round") + (zero and zero.cast("float32"))
    return shifted.op("Clip", int(limits.min), int(limits.max)).cast(dtype)


def _quantize(node: Node) -> Value:
    x, scale, zero = node.operands(3)
    dtype = (
        zero.dtype if zero else dtype_named(node.get("output_dtype")) if node.get("output_dtype") else "uint8"
    )
    return _rounded(x.cast(scale.dtype) / _spread(node, scale), _spread(node, zero), dtype)


def _dequantize(node: Node) -> Value:
    x, scale, zero = node.operands(3)
    dtype = dtype_named(node.get("output_dtype")) if node.get("output_dtype") else scale.dtype
    return (_centred(x, _spread(node, zero)).cast("float32") * _spread(node, scale.cast("float32"))).cast(
        dtype
    )


def _by_row(parameter: Value | None) -> Value | None:
    return parameter.reshape(-1, 1) if parameter and parameter.rank == 1 and parameter.size > 1 else parameter


def _product(a: Value, b: Value, a_zero: Value | None, b_zero: Value | None) -> Value:
    return _centred(a, _by_row(a_zero)) @ _centred(b, b_zero)


def _convolution(node: Node, x: Value, w: Value, x_zero: Value | None, w_zero: Value | None) -> Value:
    return _centred(x, x_zero).op("Conv", _centred(w, w_zero and w_zero.along(0, w.rank)), **node.attributes)


def _qlinear_matmul(node: Node) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = node.inputs
    factor = _by_row(a_scale.cast("float32")) * b_scale.cast("float32") / scale.cast("float32")
    return _rounded(_product(a, b, a_zero, b_zero).cast("float32") * factor, zero, zero.dtype)


def _qlinear_conv(node: Node) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias = node.operands(9)
    sums = _convolution(node, x, w, x_zero, w_zero) + (bias and bias.along(1, x.rank))
    return _rounded(sums.cast("float32") * (x_scale * w_scale / scale).along(1, x.rank), zero, zero.dtype)


def _matmul_to_float(node: Node) -> Value:
    a, b, a_scale, b_scale, a_zero, b_zero, bias = node.operands(7)
    return _product(a, b, a_zero, b_zero).cast(a_scale.dtype) * (a_scale * b_scale) + bias


def _dynamic_matmul(node: Node) -> Value:
    x, b, b_scale, b_zero, bias = node.operands(5)
    a, a_scale, a_zero = x.ops("DynamicQuantizeLinear", count=3)
    return _product(a, b, a_zero, b_zero).cast(x.dtype) * (a_scale * b_scale) + bias


RULES: dict[str, Rule] = {
    "ConvInteger": lambda node: _convolution(node, *node.operands(4)),
    "DequantizeLinear": _dequantize,
    "MatMulInteger": lambda node: _product(*node.operands(4)),
    "QLinearConv": _qlinear_conv,
    "QLinearMatMul": _qlinear_matmul,
    "QuantizeLinear": _quantize,
    "com.microsoft.DequantizeLinear": _dequantize,
    "com.microsoft.DynamicQuantizeMatMul": _dynamic_matmul,
    "com.microsoft.MatMulIntegerToFloat": _matmul_to_float,
    "com.microsoft.QuantizeLinear": _quantize,
}
