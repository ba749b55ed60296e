"""Ends a row that no vector divides with a scalar loop. TVM would make all of the row scalar."""

from __future__ import annotations

import tvm_ffi
from tvm import ir, s_tir, sym, tirx

from farm.compiler import statements as s
from farm.compiler.inspection import find


def separate(func: tirx.PrimFunc) -> tirx.PrimFunc:
    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.For, _separated)))


def _separated(lanes: tirx.For) -> tirx.Stmt:
    inner = lanes.body
    if lanes.kind != tirx.ForKind.VECTORIZED or not isinstance(inner, s_tir.SBlockRealize):
        return lanes
    width, variable = int(lanes.extent), lanes.loop_var
    values = dict(zip((axis.var for axis in inner.block.iter_vars), inner.iter_values, strict=True))
    body = s.substitute(inner.block.body, values)
    # An index that is kept from passing the row's end, as in a padded panel, is no vector's either.
    clamps = [each for each in find(body, tirx.Min) if _runs_into_limit(each, variable)]
    if isinstance(inner.predicate, tirx.IntImm) and not clamps:
        return lanes
    free = tvm_ffi.structural_map(body, (tirx.Min, lambda x: x.a if _runs_into_limit(x, variable) else x))
    whole = s.lanes(width, lambda i: s.substitute(free, {variable: i}))
    tail = s.loop(width, lambda i: s.substitute(s.when([inner.predicate], _rebound(body)), {variable: i}))
    # Each of these holds up to some lane, and for none after it.
    fits = tirx.all(inner.predicate, *(each.a <= each.b for each in clamps))
    return tirx.IfThenElse(s.substitute(fits, {variable: width - 1}), whole, tail)


def _rebound(body: tirx.Stmt) -> tirx.Stmt:
    """A copy with variables of its own, such as ArgMax's sums bind. Each may be bound only once."""
    fresh = {bind.var: tirx.Var(bind.var.name, bind.var.ty) for bind in find(body, tirx.Bind)}
    return s.substitute(body, fresh)


def _runs_into_limit(least: tirx.Min, lane: ir.Var) -> bool:
    if lane in set(find(least.b, ir.Var)) or find(least, ir.TensorLoad):
        return False
    steps = sym.detect_linear_equation(least.a, [lane])
    return bool(steps) and isinstance(steps[0], tirx.IntImm) and int(steps[0]) == 1
