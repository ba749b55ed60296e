"""Reads a kernel as one sum: what is summed over which axes, and what is done with each total.

Padding before the sum and the elementwise operators after it become part of its expressions. A rule can then
write the loops afresh, whatever operator or layout the kernel came from.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm_ffi
from tvm import ir, s_tir, sym, tirx

from farm.compiler import inspection
from farm.compiler.quantized import words
from farm.compiler.statements import Expr, substitute, unravel

Place = dict[ir.Var, Expr]


@dataclass(frozen=True)
class Axes:
    """Several axes counted as one, the last fastest. None has an extent of 1."""

    extents: Mapping[ir.Var, int]

    @property
    def size(self) -> int:
        return math.prod(self.extents.values())

    @property
    def last(self) -> ir.Var | None:
        return next(reversed(list(self.extents)), None)

    def divides(self, lanes: int) -> bool:
        """Whether runs of that many stay within the last axis."""
        return self.extents.get(self.last, 1) % lanes == 0

    def at(self, run: Expr, lanes: int = 1, lane: Expr = 0) -> Place:
        """Element `run * lanes + lane`, written so that TVM sees that only the last axis has the lane."""
        if not self.extents or not self.divides(lanes):
            return dict(zip(self.extents, unravel(run * lanes + lane, [*self.extents.values()]), strict=True))
        *outer, inner = self.extents.values()
        *places, last = unravel(run, [*outer, inner // lanes])
        return dict(zip(self.extents, [*places, last * lanes + lane], strict=True))


@dataclass(frozen=True)
class Sum:
    """Or another reduction, such as a maximum."""

    spatial: Axes
    """In the order of the output."""
    reduced: Axes
    total: ir.Var
    """Stands for the running total in `update` and `result`."""
    start: ir.Expr
    update: ir.Expr
    result: tirx.BufferStore

    @property
    def dtype(self) -> str:
        return str(self.total.ty.dtype)

    @property
    def factors(self) -> tuple[ir.Expr, ir.Expr] | None:
        """Those of each term, if it is a sum of products that starts from zero."""
        update = self.update
        if not (isinstance(update, tirx.Add) and update.a.same_as(self.total)):
            return None
        from_zero = isinstance(self.start, tirx.FloatImm | tirx.IntImm) and self.start.value == 0
        found = (update.b.a, update.b.b) if isinstance(update.b, tirx.Mul) else words.factors(update.b)
        return found if from_zero and not uses(update.b, self.total) else None

    @property
    def in_words(self) -> bool:
        """Whether each of its `factors` is four 8-bit values."""
        return isinstance(self.update, tirx.Add) and words.factors(self.update.b) is not None

    def finish(self, place: Place, total: Expr) -> tirx.Stmt:
        return substitute(self.result, place | {self.total: total})


def read(func: tirx.PrimFunc) -> Sum | None:
    if inspection.is_scheduled(func) or not all(inspection.tensor_of(each.ty) for each in func.params):
        return None
    func = _inlined(func)
    stages = [_stage(nest) for nest in tirx.stmt_list(func.body.block.body)]
    if not 1 <= len(stages) <= 2 or None in stages:
        return None
    summing, *after = (block for block in stages if block is not None)
    if not isinstance(summing.init, tirx.BufferStore) or any(block.init is not None for block in after):
        return None
    spatial, reduced = (_axes(summing, kind) for kind in (tirx.IterVar.DataPar, tirx.IterVar.CommReduce))
    totals, written = summing.body.buffer, _plain(summing, summing.body).indices
    if not _same([each for each in written if not _is_zero(each)], list(spatial), in_order=False):
        return None
    total = tirx.Var("total", str(totals.dtype))
    result = tirx.BufferStore(totals, total, written)
    if after:
        result = None if totals in func.params else _epilogue(after[0], totals, written, spatial, total)
    update = _with_total(_plain(summing, summing.body).value, totals, written, total)
    start = _plain(summing, summing.init).value
    if result is None or update is None:
        return None
    if any(load.source.same_as(result.buffer) for load in _loads([start, update, result])):
        return None
    order = {
        variable: spatial[variable]
        for place in result.indices
        for variable in spatial
        if uses(place, variable)
    }
    return (
        Sum(Axes(order), Axes(reduced), total, start, update, result) if len(order) == len(spatial) else None
    )


def uses(node: Any, variable: ir.Var) -> bool:
    return any(found.same_as(variable) for found in inspection.find(node, ir.Var))


def runs_along(node: Any, variable: ir.Var | None) -> bool:
    """Whether each load that depends on the axis finds its neighbours next to each other in memory."""
    return variable is not None and all(
        uses(_varying(load)[-1], variable) for load in _loads(node) if uses(load, variable)
    )


def suits_vectors(node: Any, variable: ir.Var | None) -> bool:
    """TVM's code for vectors of conditions, integers and calls is slow, and does not always compile."""
    if variable is None or not runs_along(node, variable):
        return False
    for call in inspection.find(node, (ir.Call, tirx.Select)):
        if not (inspection.operator_name(call) or "").endswith("if_then_else") or uses(
            call.args[0], variable
        ):
            return False
    for load in _loads(node):
        *outer, last = _varying(load) or [variable]
        is_offset = isinstance(last, tirx.Add) and last.b.same_as(variable) and not uses(last.a, variable)
        if uses(load, variable) and (uses(outer, variable) or not (last.same_as(variable) or is_offset)):
            return False
    values = inspection.find(node, (ir.TensorLoad, tirx.Cast))
    types = ("float16", "float32", *(["int32"] if isinstance(node, ir.TensorLoad) else []))
    return all(str(value.ty.dtype) in types for value in values)


def _loads(node: Any) -> list[ir.TensorLoad]:
    return inspection.find(node, ir.TensorLoad)


def _varying(load: ir.TensorLoad) -> list[ir.Expr]:
    return [place for place in load.indices if not isinstance(place, tirx.IntImm)]


def _inlined(func: tirx.PrimFunc) -> tirx.PrimFunc:
    sch = s_tir.Schedule(func)
    for block in sch.get_child_blocks(sch.get_sblock("root")):
        if sch.get(block).init is None and sch.get_consumers(block):
            with contextlib.suppress(s_tir.ScheduleError):
                sch.compute_inline(block)
    return sch.mod["main"]


def _stage(nest: tirx.Stmt) -> s_tir.SBlock | None:
    """The block, if the nest is one store with a whole loop for each of its axes."""
    loops = {}
    while isinstance(nest, tirx.For) and _is_zero(nest.min) and isinstance(nest.extent, tirx.IntImm):
        loops[nest.loop_var], nest = int(nest.extent), nest.body
    if not isinstance(nest, s_tir.SBlockRealize) or not isinstance(nest.predicate, tirx.IntImm):
        return None
    block = nest.block
    for axis, value in zip(block.iter_vars, nest.iter_values, strict=True):
        extent = 1 if _is_zero(value) else loops.pop(value, None)
        is_known = axis.iter_type in (tirx.IterVar.DataPar, tirx.IterVar.CommReduce)
        if (
            not extent
            or not is_known
            or not _same([axis.dom.extent], [tirx.const(extent, axis.dom.extent.ty.dtype)])
        ):
            return None
    is_whole = all(extent == 1 for extent in loops.values()) and not block.match_buffers
    return block if is_whole and isinstance(block.body, tirx.BufferStore) else None


def _axes(block: s_tir.SBlock, kind: int) -> dict[ir.Var, int]:
    found = {axis.var: int(axis.dom.extent) for axis in block.iter_vars if axis.iter_type == kind}
    return {variable: extent for variable, extent in found.items() if extent > 1}


def _plain(block: s_tir.SBlock, store: tirx.BufferStore) -> tirx.BufferStore:
    """With zero for each axis of extent 1."""
    store = substitute(store, {axis.var: 0 for axis in block.iter_vars if int(axis.dom.extent) == 1})
    simplify = sym.Analyzer().simplify
    return tvm_ffi.structural_map(
        store, (ir.TensorLoad, lambda load: tirx.BufferLoad(load.source, [simplify(i) for i in load.indices]))
    )


def _epilogue(
    block: s_tir.SBlock,
    totals: tirx.Buffer,
    written: Sequence[Any],
    spatial: Mapping[ir.Var, int],
    total: ir.Var,
) -> tirx.BufferStore | None:
    """Its store in terms of the sum's axes, if it takes each total once."""
    store, own = _plain(block, block.body), _axes(block, tirx.IterVar.DataPar)
    taken = next((load.indices for load in _loads(store) if load.source.same_as(totals)), None)
    if taken is None:
        return None
    renamed = {here: there for here, there in zip(taken, written, strict=True) if here in own}
    if len(renamed) != len(own) or any(own[here] != spatial.get(there) for here, there in renamed.items()):
        return None
    return _with_total(substitute(store, renamed), totals, written, total)


def _with_total(node: Any, totals: tirx.Buffer, written: Sequence[Any], total: ir.Var) -> Any:
    """None if it also reads a total other than its own."""

    def replace(load: ir.TensorLoad) -> Any:
        return total if load.source.same_as(totals) and _same(load.indices, written) else load

    node = tvm_ffi.structural_map(node, (ir.TensorLoad, replace))
    return None if any(load.source.same_as(totals) for load in _loads(node)) else node


def _is_zero(value: Any) -> bool:
    return isinstance(value, tirx.IntImm) and int(value) == 0


def _same(first: Sequence[Any], second: Sequence[Any], in_order: bool = True) -> bool:
    def equal(a: Any, b: Any) -> bool:
        return bool(
            int(a) == int(b) if isinstance(a, tirx.IntImm) and isinstance(b, tirx.IntImm) else a.same_as(b)
        )

    if len(first) != len(second):
        return False
    return all(map(equal, first, second)) if in_order else set(first) == set(second)
