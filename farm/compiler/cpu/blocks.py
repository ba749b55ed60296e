"""What the rules ask about one block of a kernel, and the steps that they share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tvm import ir, s_tir, tirx

from farm.compiler.inspection import find, operator_name

Block = Any
Loop = Any

# Waking the other threads costs about as much as this many scalar steps.
_WORTH_THREADS = 8192
_SCALAR_ONLY = {"tirx.sinh", "tirx.cosh"}


def extent(sch: s_tir.Schedule, loop: Loop) -> int:
    return int(sch.get(loop).extent)


def axes(block: s_tir.SBlock, reduce: bool) -> list[tirx.IterVar]:
    return [axis for axis in block.iter_vars if (axis.iter_type == tirx.IterVar.CommReduce) == reduce]


def size(some: Sequence[tirx.IterVar]) -> int:
    return math.prod(int(axis.dom.extent) for axis in some)


def is_reduction(block: s_tir.SBlock) -> bool:
    return bool(axes(block, reduce=True))


def dtype(block: s_tir.SBlock) -> str:
    return str(block.writes[0].source.dtype)


def operands(block: s_tir.SBlock) -> list[ir.TensorLoad]:
    """What it reads, other than its own sums."""
    written = {region.source for region in block.writes}
    return [load for load in find(block.body, ir.TensorLoad) if load.source not in written]


def uses(expression: Any, axis: tirx.IterVar) -> bool:
    return any(variable.same_as(axis.var) for variable in find(expression, ir.Var))


def is_contiguous(load: ir.TensorLoad, axis: tirx.IterVar) -> bool:
    """Whether the axis indexes only the innermost dimension that has more than one element."""
    indices = [
        index for index, length in zip(load.indices, load.source.shape, strict=True) if int(length) > 1
    ]
    return bool(indices) and uses(indices[-1], axis) and not uses(indices[:-1], axis)


def can_vectorize(block: s_tir.SBlock) -> bool:
    """TVM's vectors of booleans do not match their layout in memory, and it lacks some vector functions."""
    calls = find(block.body, ir.Call)
    if any(operator_name(call) in _SCALAR_ONLY for call in calls):
        return False
    # TVM computes such a call lane by lane, and a name that is bound to it then holds only the last lane.
    if find(block.body, tirx.Bind) and not all(map(_has_vectors, calls)):
        return False
    return all(str(region.source.dtype) != "bool" for region in (*block.reads, *block.writes))


def _has_vectors(call: ir.Call) -> bool:
    return operator_name(call) == "tirx.reinterpret" or bool(
        operator_name(call) and call.op.get_attr("TVectorizable")
    )


def vectorize(sch: s_tir.Schedule, loop: Loop, width: int) -> None:
    """As unrolled vectors. LLVM keeps no vector in a register unless its width is a power of two."""
    vectors, lanes = sch.split(loop, [None, width])
    if width > 1:
        sch.unroll(vectors)
        sch.vectorize(lanes)


def share_among_threads(sch: s_tir.Schedule, loops: Sequence[Loop], work: int) -> Loop:
    """Fuse the loops. TVM gives each thread one contiguous part."""
    loop = sch.fuse(*loops)
    if work >= _WORTH_THREADS and extent(sch, loop) > 1:
        sch.parallel(loop)
    return loop


def loop_kind(work: int) -> int:
    return int(tirx.ForKind.PARALLEL if work >= _WORTH_THREADS else tirx.ForKind.SERIAL)


def innermost(nest: tirx.Stmt) -> s_tir.SBlock | None:
    """The block in a nest of loops that holds only one."""
    while isinstance(nest, tirx.For):
        nest = nest.body
    return nest.block if isinstance(nest, s_tir.SBlockRealize) else None


def is_assignment(statement: tirx.Stmt | None) -> bool:
    """One that gives the same if it is repeated."""
    return isinstance(statement, tirx.BufferStore) and not any(
        load.source.same_as(statement.buffer) for load in find(statement.value, ir.TensorLoad)
    )
