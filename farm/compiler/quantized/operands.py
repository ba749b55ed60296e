"""Recognises 8-bit tensors behind the floats or the 32-bit integers that a product is given."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from tvm import ir, relax

from farm.compiler import rewrite
from farm.compiler.inspection import operator_name, tensor_of
from farm.workloads.tensors import Array

BYTES = ("int8", "uint8")
RESHAPES = ("relax.reshape", "relax.expand_dims", "relax.squeeze", "relax.flatten")


@dataclass(frozen=True)
class Activation:
    """It stands for (data - zero) * scale."""

    data: relax.Expr
    zero: int | relax.Expr
    """An expression is one int32 that is known only at run time."""
    scale: float | None = None
    """None where the product is wanted in integers."""


@dataclass(frozen=True)
class Weights:
    steps: Array
    """Less their zero points."""
    scales: Array
    """One for each weight."""


def parameters(builder: relax.BlockBuilder, call: ir.Call) -> tuple[Array, Array] | None:
    """The scale and the zero point of a quantize or dequantize, shaped to be broadcast, if they are known."""
    scale, zero = (rewrite.constant(builder, operand) for operand in call.args[1:])
    if scale is None or zero is None or scale.dtype != np.float32:
        return None
    shape = [-1] + [1] * (call.ty.ndim - 1 - call.attrs.axis % max(call.ty.ndim, 1))
    scale, zero = (each.reshape(shape if each.size > 1 else ()) for each in (scale, zero.astype(np.int32)))
    return scale, zero


def per_tensor(builder: relax.BlockBuilder, value: relax.Expr, name: str) -> Activation | None:
    """Of `quantize` or `dequantize` between float32 and 8 bits, with one scale. `data` is its operand."""
    call = rewrite.source(builder, value)
    if operator_name(call) != f"relax.{name}" or (found := parameters(builder, call)) is None:
        return None
    types = {str(each.ty.dtype) for each in (call, call.args[0])}
    if found[0].ndim or found[1].ndim or "float32" not in types or types.isdisjoint(BYTES):
        return None
    return Activation(call.args[0], int(found[1]), float(found[0]))


def activation(builder: relax.BlockBuilder, value: relax.Expr) -> Activation | None:
    if found := per_tensor(builder, value, "dequantize"):
        return found
    call, zero = rewrite.source(builder, value), 0
    if str(value.ty.dtype) != "int32":
        return None
    if operator_name(call) == "relax.subtract":
        if (point := tensor_of(call.args[1].ty)) is None or set(point.shape) - {1}:
            return None
        known = rewrite.constant(builder, call.args[1])
        call, zero = rewrite.source(builder, call.args[0]), call.args[1] if known is None else known.item()
    if operator_name(call) != "relax.astype" or str(call.args[0].ty.dtype) not in BYTES:
        return None
    return Activation(call.args[0], zero) if call.ty.ndim == value.ty.ndim else None


def weights(builder: relax.BlockBuilder, value: relax.Expr) -> Weights | None:
    if (known := rewrite.constant(builder, value)) is not None:
        return (
            Weights(known, np.broadcast_to(np.float32(1), known.shape)) if known.dtype == np.int32 else None
        )
    call = rewrite.source(builder, value)
    if (name := operator_name(call)) == "relax.dequantize":
        known, found = rewrite.constant(builder, call.args[0]), parameters(builder, call)
        if known is None or found is None or known.dtype.name not in BYTES:
            return None
        return Weights(known - found[1], np.broadcast_to(found[0], known.shape))
    if name not in (*RESHAPES, "relax.permute_dims") or (inner := weights(builder, call.args[0])) is None:
        return None
    if name in RESHAPES:
        shape = [int(size) for size in call.ty.shape]
        return Weights(inner.steps.reshape(shape), inner.scales.reshape(shape))
    axes = call.attrs.axes and [int(axis) for axis in call.attrs.axes]
    return Weights(inner.steps.transpose(axes), inner.scales.transpose(axes))


def converted(name: str, found: Activation, dtype: str = "float32") -> relax.Expr:
    """The inverse of `per_tensor`."""
    scale, zero = relax.const(found.scale, "float32"), relax.const(found.zero, "int32")
    return getattr(relax.op, name)(found.data, scale, zero, out_dtype=dtype)
