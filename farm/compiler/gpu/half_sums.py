"""Sums short runs of float16 products in float16, which Mali does twice as fast as float32.

Each run is then added to the float32 total, so the rounding error does not grow with the sum's length.
"""

from __future__ import annotations

import functools
import operator

import tvm_ffi
from tvm import ir, tirx

from farm.compiler import inspection
from farm.compiler.gpu import limits
from farm.compiler.statements import substitute

MARK = "farm.float16_run"
"""Annotates an unrolled loop of a sum."""


def apply(func: tirx.PrimFunc) -> tirx.PrimFunc:
    if not any(
        MARK in loop.annotations and _float16_term(loop) is not None
        for loop in inspection.find(func.body, tirx.For)
    ):
        return func
    func = limits.with_buffers_sized(func)
    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.For, _as_one_update)))


def _as_one_update(loop: tirx.For) -> tirx.Stmt:
    term = _float16_term(loop) if MARK in loop.annotations else None
    if term is None:
        return loop
    terms = [substitute(term, {loop.loop_var: step}) for step in range(int(loop.extent))]
    run = functools.reduce(operator.add, terms).astype("float32")

    def update(store: tirx.BufferStore) -> tirx.Stmt:
        return tirx.BufferStore(store.buffer, store.value.a + run, store.indices)

    return tvm_ffi.structural_map(loop.body, (tirx.BufferStore, update))


def _float16_term(loop: tirx.For) -> ir.Expr | None:
    """What the loop's one store adds to a float32 total, if that was widened from float16."""
    stores = inspection.find(loop.body, tirx.BufferStore)
    if len(stores) != 1 or not isinstance(stores[0].value, tirx.Add):
        return None
    term = stores[0].value.b
    factors = [term.a, term.b] if isinstance(term, tirx.Mul) else [term]
    if all(isinstance(each, tirx.Cast) and str(each.value.ty.dtype) == "float16" for each in factors):
        return functools.reduce(operator.mul, [each.value for each in factors])
    return None
