"""Operators on each element, and sums along an axis."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from tvm import relax, tirx

from farm.compiler import rewrite, sizes
from farm.compiler import statements as s
from farm.compiler.frontend.onnx_graph import matching
from farm.compiler.frontend.onnx_graph.values import Node, Rule, Value, dtype_named

_LARGEST_EXPONENT_BITS = 6
_MOST_FACTORS = 4


def _cast(node: Node) -> Value:
    x, dtype = node.inputs[0], dtype_named(node.get("to"))
    if dtype == "bool" and x.dtype != dtype:
        return x.equals(0).op("Not")
    return x if x.dtype == dtype else x.graph.emit(relax.op.astype(x.expr, dtype))


def _clip(node: Node) -> Value:
    """TVM's is a finished kernel, which no layout passes through."""
    x, *bounds = node.operands(3)
    for bound, name, limit in zip(bounds, ("min", "max"), ("Max", "Min"), strict=True):
        bound = node.get(name) if bound is None else bound.reshape()
        x = x if bound is None else x.op(limit, bound)
    result: Value = x
    return result


def _pairwise(operator: Any, node: Node) -> Value:
    """TVM stacks the operands and reduces the stack."""
    return node.graph.emit(functools.reduce(operator, [value.expr for value in node.inputs]))


def _prelu(node: Node) -> Value:
    x: Value = node.inputs[0]
    return (x * node.inputs[1]).where(x < 0, x)


def _pow(node: Node) -> Value | None:
    """The C library's takes one number at a time, and integers must come out exactly."""
    x: Value = node.inputs[0]
    y: Value = node.inputs[1]
    exponent = y.known.item() if y.known is not None and y.size == 1 and y.rank <= x.rank else None
    if exponent is not None and exponent in range(1, _MOST_FACTORS + 1):
        return functools.reduce(Value.__mul__, [x] * int(exponent))
    if x.is_float:
        return None if x.dtype == y.dtype else x.op("Pow", y.cast(x.dtype))
    if y.is_float:
        return x.cast(y.dtype).op("Pow", y).cast(x.dtype)
    result, base = x.like(1), x
    for bit in range(_LARGEST_EXPONENT_BITS):
        result = result * base.where(y.op("BitwiseAnd", 1 << bit) > 0, 1)
        base = base * base
    return result.where((y < 0).op("And", x.op("Abs") > 1).op("Not"), 0)


def _log1p(x: Value) -> Value:
    """The quotient cancels the rounding of 1 + x."""
    rounded = x + 1
    plain = rounded.op("Log")
    return x.where(rounded.equals(1), plain.where(x > 1, plain * (x / (rounded - 1))))


def _expm1(node: Node) -> Value:
    x: Value = node.inputs[0]
    series = x.like(1)
    for degree in range(12 if x.dtype == "float64" else 6, 1, -1):
        series = series * x * (1 / degree) + 1
    return (series * x).where(x.op("Abs") < 0.25, x.op("Exp") - 1)


def _bit_cast(node: Node) -> Value:
    x: Value = node.inputs[0]
    dtype = dtype_named(node.get("to"))
    if "bool" in (x.dtype, dtype):
        return x.cast(dtype)
    return x.computed("bit_cast", x.shape, lambda i, a: tirx.reinterpret(dtype, a(*i)))


def _cumulative(operator: Any, neutral: int, node: Node) -> Value:
    x: Value = node.inputs[0]
    axis = int(np.asarray(node.setting("axis", 1)).item()) % x.rank

    def turned(value: Value) -> Value:
        return value.slice(axis, -1, -sizes.UNBOUNDED, -1) if node.get("reverse") else value

    x = turned(x)
    if node.get("exclusive"):
        x = x.pad(axis, 1, -1, neutral)
    if sizes.is_open(*x.shape):
        return turned(_running(x, axis, tirx.Mul if neutral else tirx.Add))
    return turned(x if x.known is not None else node.graph.emit(operator(x.expr, axis)))


def _running(x: Value, axis: int, combine: Any) -> Value:
    """TVM's GPU kernels fail on open sizes."""
    shape = (math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))
    given, totals = buffers = [s.buffer(name, shape, x.dtype, "global") for name in ("given", "totals")]

    def step(outer: s.Expr, place: s.Expr, inner: s.Expr) -> tirx.Stmt:
        own = given[outer, place, inner]
        total = tirx.if_then_else(place > 0, combine(totals[outer, place - 1, inner], own), own)
        return s.store(totals, [outer, place, inner], total)

    body = s.loop(shape[0], lambda o: s.loop(shape[1], lambda p: s.loop(shape[2], lambda i: step(o, p, i))))
    made = rewrite.written(x.graph.builder, "running", buffers, body, [x.reshape(*shape).expr])
    return x.graph.emit(made).reshape(*x.shape)


def _log_cum_sum_exp(node: Node) -> Value:
    """Each step doubles the run that an element covers. ONNX's definition is a loop over all of them."""
    x: Value = node.inputs[0]
    axis, wide = node.get("axis", 0), x.cast("float64" if x.dtype == "float64" else "float32")
    for step in range(int(x.shape[axis] - 1).bit_length()):
        earlier = wide.pad(axis, 1 << step, -(1 << step), -math.inf)
        larger = wide.op("Max", earlier)
        summed = larger + _log1p((wide.op("Min", earlier) - larger).op("Exp"))
        wide = larger.where(larger.op("IsInf"), summed)
    return wide.cast(x.dtype)


def _shift(node: Node) -> Value:
    """LLVM leaves a shift by the whole width or more undefined."""
    x, by = node.inputs
    bits, is_left = np.iinfo(x.dtype).bits, node.get("direction") == "LEFT"
    is_plain = (by < bits).op("And", (by < 0).op("Not"))
    shift = relax.op.left_shift if is_left else relax.op.right_shift
    shifted = node.graph.emit(shift(x.expr, by.where(is_plain, bits - 1).expr))
    return shifted.where(is_plain, 0) if is_left or x.dtype.startswith("u") else shifted


def _reduction(node: Node) -> Value | None:
    """TVM misreads an empty list of axes, has no order on booleans, and starts a maximum above -inf."""
    x: Value = node.inputs[0]
    axes, kind = node.setting("axes", 1), node.operator.removeprefix("Reduce")
    if not x.rank or (not axes and node.get("noop_with_empty_axes")):
        return x
    if kind in ("Max", "Min") and x.is_float:
        extreme, infinite = (relax.op.max, -math.inf) if kind == "Max" else (relax.op.min, math.inf)
        settings = (axes or None, bool(node.get("keepdims", 1)))
        others = x.equals(infinite).op("Not").cast("int32")
        any_other = node.graph.emit(relax.op.max(others.expr, *settings)) > 0
        return node.graph.emit(extreme(x.expr, *settings)).where(any_other, infinite)
    if axes and x.dtype != "bool" and (x.is_float or kind != "Mean"):
        return None
    axes, keep = axes or range(x.rank), bool(node.get("keepdims", 1))
    if kind == "Mean" and not x.is_float:
        return x.reduce("Sum", axes, keep) / math.prod(x.shape[axis] for axis in axes)
    return x.cast("uint8" if x.dtype == "bool" else x.dtype).reduce(kind, axes, keep).cast(x.dtype)


def _log_sum_exp(node: Node) -> Value:
    """TVM's subtracts the maximum even where that is infinite."""
    x: Value = node.inputs[0]
    axes, keep = node.setting("axes", 1), bool(node.get("keepdims", 1))
    if not x.rank or (not axes and node.get("noop_with_empty_axes")):
        return x
    axes = axes or list(range(x.rank))
    # This maximum is never below the lowest finite number.
    peak = node.graph.emit(relax.op.max(x.expr, axes, keepdims=True)).op("Min", float(np.finfo(x.dtype).max))
    total = (x - peak).op("Exp").reduce("Sum", axes, keep).op("Log")
    return total + peak.reshape(*total.shape)


def _thresholded_relu(node: Node) -> Value:
    """TVM's multiplies by 0, which leaves NaN."""
    x: Value = node.inputs[0]
    return x.where(x > node.get("alpha", 1.0), 0)


def _elu(node: Node) -> Value:
    """TVM's has constants in float32."""
    x: Value = node.inputs[0]
    return ((x.op("Exp") - 1) * node.get("alpha", 1.0)).where(x < 0, x)


def _equal(node: Node) -> Value | None:
    """TVM's code for booleans that differ does not compile."""
    first, second = node.inputs
    return first.op("Xor", second).op("Not") if first.dtype == "bool" else None


def _is_inf(node: Node) -> Value:
    """TVM's ignores the signs that are asked for."""
    x: Value = node.inputs[0]
    signs = {"detect_positive": math.inf, "detect_negative": -math.inf}
    first, second = (x.equals(value if node.get(name, 1) else math.nan) for name, value in signs.items())
    return first.op("Or", second)


def _where(node: Node) -> Value | None:
    """Exporters leave masks that mask nothing."""
    condition, *choices = node.inputs
    if condition.known is None or condition.known.any() != condition.known.all():
        return None
    return choices[0 if condition.known.all() else 1].expand(
        *matching.broadcast(node.graph, *(v.shape for v in node.inputs))
    )


def _gemm(node: Node) -> Value:
    a, b, addend = node.operands(3)
    a, b = (x.move(-1, -2) if node.get(flag) else x for x, flag in ((a, "transA"), (b, "transB")))
    scales = [node.get(name, 1.0) for name in ("alpha", "beta")]
    return (a @ b) * scales[0] + (addend and addend * scales[1])


RULES: dict[str, Rule] = {
    "BitCast": _bit_cast,
    "BitShift": _shift,
    "Cast": _cast,
    "Celu": lambda node: (node.inputs[0] / node.get("alpha", 1.0)).op("Elu") * node.get("alpha", 1.0),
    "Clip": _clip,
    "CumProd": functools.partial(_cumulative, relax.op.cumprod, 1),
    "CumSum": functools.partial(_cumulative, relax.op.cumsum, 0),
    "Elu": _elu,
    "Equal": _equal,
    "Gemm": _gemm,
    "IsInf": _is_inf,
    "Where": _where,
    "Expm1": _expm1,
    "Log1p": lambda node: _log1p(node.inputs[0]),
    "LogCumSumExp": _log_cum_sum_exp,
    "Max": functools.partial(_pairwise, relax.op.maximum),
    "Mean": lambda node: _pairwise(relax.op.add, node) / len(node.inputs),
    "Min": functools.partial(_pairwise, relax.op.minimum),
    "Pow": _pow,
    "PRelu": _prelu,
    "ai.onnx.ml.Binarizer": lambda node: (node.inputs[0] > node.get("threshold", 0.0)).cast(
        node.inputs[0].dtype
    ),
    "Sum": functools.partial(_pairwise, relax.op.add),
    **{f"Reduce{kind}": _reduction for kind in ("Max", "Mean", "Min", "Prod", "Sum")},
    "ReduceLogSumExp": lambda node: (_log_sum_exp if node.inputs[0].is_float else _reduction)(node),
    "ThresholdedRelu": _thresholded_relu,
}
