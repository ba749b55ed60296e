"""Rewrites the operators that TVM gets wrong for NaN, infinities or zeros of either sign.

Its simplifier treats floats as it does integers, and its searches and sorts assume that all values compare.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import ir, relax, te, tirx, topi

from farm.compiler import rewrite
from farm.compiler.inspection import operator_name

_COMPARISONS = {f"relax.{name}" for name in ("equal", "less", "less_equal", "greater", "greater_equal")}
_CONNECTIVES = {"relax.logical_and", "relax.logical_or"}


def correct(builder: relax.BlockBuilder, call: ir.Call) -> relax.Expr | None:
    rule = _RULES.get(operator_name(call) or "")
    return rule(builder, call) if rule else None


def _is_float(value: relax.Expr) -> bool:
    return isinstance(value.ty, relax.TensorType) and "float" in str(value.ty.dtype)


def _with_zero(builder: relax.BlockBuilder, call: ir.Call) -> relax.Expr | None:
    """TVM compiles a scalar into its kernel, and then takes x * 0 and 0 / x for 0, and x + 0 for x."""

    def is_zero(value: relax.Expr) -> bool:
        return value.ty.ndim == 0 and (known := rewrite.constant(builder, value)) is not None and not known

    if not _is_float(call) or not any(map(is_zero, call.args)):
        return None
    operands = [
        rewrite.as_constant(np.reshape(np.asarray(rewrite.constant(builder, each)), 1))
        if is_zero(each)
        else each
        for each in call.args
    ]
    result = relax.Call(call.op, operands)
    return result if call.ty.ndim else relax.op.reshape(result, ())


def _equal(builder: relax.BlockBuilder, call: ir.Call) -> relax.Expr | None:
    """TVM takes x == x for true."""
    first, second = (rewrite.source(builder, each) for each in call.args)
    if not _is_float(call.args[0]) or not first.same_as(second):
        return None
    return _negated(relax.op.isnan(call.args[0]))


def _not_equal(builder: relax.BlockBuilder, call: ir.Call) -> relax.Expr | None:
    """On a CPU, TVM's is false for NaN."""
    if not _is_float(call.args[0]):
        return None
    equal = builder.normalize(relax.op.equal(*call.args))
    return _negated(_equal(builder, equal) or equal)


def _not(builder: relax.BlockBuilder, call: ir.Call) -> relax.Expr | None:
    """TVM takes `not x < y` for x >= y."""

    def compares_floats(value: relax.Expr) -> bool:
        inner = rewrite.source(builder, value)
        if operator_name(inner) in _CONNECTIVES:
            return any(map(compares_floats, inner.args))
        return operator_name(inner) in _COMPARISONS and _is_float(inner.args[0])

    return _negated(call.args[0]) if compares_floats(call.args[0]) else None


def _negated(flags: relax.Expr) -> relax.Expr:
    """The simplifier does not look into this form."""
    return relax.op.logical_xor(flags, relax.const(True))


def _sign(builder: relax.BlockBuilder, call: ir.Call) -> relax.Expr | None:
    x = call.args[0]
    if not _is_float(x):
        return None
    # This is false only for NaN. TVM makes no vectors of `isnan`.
    is_number = relax.op.greater(relax.op.abs(x), relax.const(-1, str(x.ty.dtype)))
    return relax.op.where(is_number, call, x)


def _search(builder: relax.BlockBuilder, call: ir.Call) -> relax.Expr:
    """The first NaN wins. TVM answers -1 where no value beats the limit of its type."""
    x = call.args[0]
    if not _is_float(x):
        return relax.op.maximum(call, relax.const(0, str(call.ty.dtype)))
    is_max, axis = operator_name(call) == "relax.argmax", call.attrs.axis

    def compute(tensor: te.Tensor) -> te.Tensor:
        search = topi.argmax if is_max else topi.argmin
        return search(_ranks(tensor, is_max), None if axis is None else int(axis), call.attrs.keepdims)

    return builder.call_te(compute, x, primfunc_name_hint="argmax" if is_max else "argmin")


def _top_k(builder: relax.BlockBuilder, call: ir.Call) -> relax.Expr | None:
    """NaN sorts after every number."""
    x, settings = call.args[0], call.attrs
    if not _is_float(x):
        return None
    ranks, dtype = builder.emit_te(_ranks, x, primfunc_name_hint="ranks"), str(settings.dtype)
    both = builder.emit(relax.op.topk(ranks, settings.k, settings.axis, "both", settings.largest, dtype))
    places = builder.emit(relax.TupleGetItem(both, 1))
    values = builder.emit(relax.op.gather_elements(x, places, settings.axis % x.ty.ndim))
    return {"both": relax.Tuple([values, places]), "values": values, "indices": places}[settings.ret_type]


def _ranks(x: te.Tensor, nan_is_largest: bool = True) -> te.Tensor:
    """Return integers in the order of the floats `x`, with both zeros equal and NaN at one end."""
    wide, whole = ("float64", "int64") if str(x.dtype) == "float64" else ("float32", "int32")
    most = tirx.const(np.iinfo(whole).max, whole)
    infinity = tirx.const(np.array(np.inf, wide).view(whole).item(), whole)

    def rank(value: Any) -> Any:
        bits = tirx.reinterpret(whole, value.astype(wide))
        size = bits & most
        ordered = tirx.Select(bits < tirx.const(0, whole), -size, size)
        return tirx.Select(size > infinity, most if nan_is_largest else -most, ordered)

    return te.compute(x.shape, lambda *index: rank(x(*index)), "ranks")


_RULES: dict[str, Callable[[relax.BlockBuilder, ir.Call], relax.Expr | None]] = {
    **dict.fromkeys(("relax.add", "relax.multiply", "relax.divide"), _with_zero),
    **dict.fromkeys(("relax.argmax", "relax.argmin"), _search),
    "relax.equal": _equal,
    "relax.logical_not": _not,
    "relax.not_equal": _not_equal,
    "relax.sign": _sign,
    "relax.topk": _top_k,
}
