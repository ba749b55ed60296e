"""Quantising and dequantising as plain arithmetic, which then joins the kernel before it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tvm import ir, relax

from farm.compiler import rewrite
from farm.compiler.inspection import operator_name
from farm.compiler.quantized import operands
from farm.workloads.tensors import Array

_MOST_TERMS = 2
_DEEPEST = 8


@dataclass(frozen=True)
class _Linear:
    """A sum of integer tensors, each cast to float32 and with its factor, and a constant."""

    terms: Sequence[tuple[relax.Expr, Array]]
    constant: Array

    def times(self, factor: Array | float) -> _Linear:
        return _Linear([(term, own * factor) for term, own in self.terms], self.constant * factor)


def expand(builder: relax.BlockBuilder, call: ir.Call) -> relax.Expr | None:
    if operator_name(call) not in ("relax.quantize", "relax.dequantize") or not call.ty.ndim:
        return None
    if operator_name(call) == "relax.dequantize" and str(call.ty.dtype) == "float32":
        return _dequantize(builder, call)
    found = operands.per_tensor(builder, call, "quantize")
    if found is None or found.scale is None:
        return None
    value, low, high = _unclipped(builder, found.data)
    if (linear := _linear(builder, value, _DEEPEST)) and linear.terms:
        linear = linear.times(1 / found.scale)
        scaled = [relax.op.multiply(term, _floats(factor)) for term, factor in linear.terms]
        steps = relax.op.round(
            functools.reduce(relax.op.add, [scaled[0], _floats(linear.constant + found.zero), *scaled[1:]])
        )
    else:
        steps = relax.op.round(relax.op.multiply(value, _floats(1 / found.scale)))
        steps = relax.op.add(steps, _floats(found.zero)) if found.zero else steps
    ends = np.iinfo(str(call.ty.dtype))
    limits = np.clip(np.rint(np.array([low, high]) / found.scale) + found.zero, ends.min, ends.max)
    return relax.op.astype(relax.op.astype(relax.op.clip(steps, *limits.tolist()), "int32"), call.ty.dtype)


def _dequantize(builder: relax.BlockBuilder, call: ir.Call) -> relax.Expr | None:
    if (found := operands.parameters(builder, call)) is None:
        return None
    scale, zero = found
    if (known := rewrite.constant(builder, call.args[0])) is not None:
        return _floats((known - zero).astype(np.float32) * scale)
    value = relax.op.astype(relax.op.astype(call.args[0], "int32"), "float32")
    return relax.op.multiply(relax.op.subtract(value, _floats(zero)) if zero.any() else value, _floats(scale))


def _unclipped(builder: relax.BlockBuilder, value: relax.Expr) -> tuple[relax.Expr, float, float]:
    """Quantising clips anyway, so an activation such as ReLU only moves its limits."""
    call = rewrite.source(builder, value)
    low, high = -np.inf, np.inf
    if (name := operator_name(call)) == "relax.nn.relu":
        low = 0.0
    elif name == "relax.clip" and all(hasattr(limit, "value") for limit in call.args[1:]):
        low, high = (float(limit.value) for limit in call.args[1:])
    elif name in ("relax.maximum", "relax.minimum") and call.args[1].ty.ndim == 0:
        if (limit := rewrite.constant(builder, call.args[1])) is None:
            return value, low, high
        low, high = (float(limit), high) if name == "relax.maximum" else (low, float(limit))
    else:
        return value, low, high
    inner, *limits = _unclipped(builder, call.args[0])
    low, high = np.clip(limits, low, high).tolist()
    return inner, low, high


def _linear(builder: relax.BlockBuilder, value: relax.Expr, depth: int) -> _Linear | None:
    if (known := rewrite.constant(builder, value)) is not None:
        return _Linear((), known.astype(np.float64))
    call = rewrite.source(builder, value)
    if (name := operator_name(call)) == "relax.astype" and "int" in str(call.args[0].ty.dtype):
        return _Linear([(value, np.ones(()))], np.zeros(()))
    if name not in ("relax.add", "relax.subtract", "relax.multiply") or not depth:
        return None
    first, second = (_linear(builder, operand, depth - 1) for operand in call.args)
    if first is None or second is None or len(first.terms) + len(second.terms) > _MOST_TERMS:
        return None
    if name == "relax.multiply":
        if first.terms and second.terms:
            return None
        return first.times(second.constant) if first.terms else second.times(first.constant)
    second = second.times(-1) if name == "relax.subtract" else second
    return _Linear([*first.terms, *second.terms], first.constant + second.constant)


def _floats(values: Array | float) -> relax.Expr:
    """A scalar would be compiled into its kernel, which layers of other scales could then not share."""
    return rewrite.as_constant(np.atleast_1d(np.asarray(values, np.float32)))
