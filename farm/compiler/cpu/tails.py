"""Ends a row that no vector divides with a scalar loop. TVM would make all of the row scalar."""

from __future__ import annotations

import tvm_ffi
from tvm import s_tir, tirx

from farm.compiler import statements as s


def separate(func: tirx.PrimFunc) -> tirx.PrimFunc:
    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.For, _separated)))


def _separated(lanes: tirx.For) -> tirx.Stmt:
    inner = lanes.body
    if lanes.kind != tirx.ForKind.VECTORIZED or not isinstance(inner, s_tir.SBlockRealize):
        return lanes
    if isinstance(inner.predicate, tirx.IntImm):
        return lanes
    width, variable = int(lanes.extent), lanes.loop_var
    values = dict(zip((axis.var for axis in inner.block.iter_vars), inner.iter_values, strict=True))
    body = s.substitute(inner.block.body, values)
    whole = s.lanes(width, lambda i: s.substitute(body, {variable: i}))
    tail = s.loop(width - 1, lambda i: s.substitute(s.when([inner.predicate], body), {variable: i}))
    # A split's condition holds up to some lane, and for none after it.
    return tirx.IfThenElse(s.substitute(inner.predicate, {variable: width - 1}), whole, tail)
