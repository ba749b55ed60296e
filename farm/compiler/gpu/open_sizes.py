"""Kernels whose sizes are known only when they run."""

from __future__ import annotations

import contextlib
import math

import tvm
import tvm_ffi
from tvm import IRModule, ir, s_tir, tirx

from farm.compiler import sizes
from farm.compiler import statements as s
from farm.compiler.inspection import find, operator_name


def thread_per_element(func: tirx.PrimFunc, group: int) -> tirx.PrimFunc | None:
    """Give each stage that is not inlined a thread for each element.

    The loops are written here, since TVM's schedules often cannot prove that open ones may be fused.
    """
    sch = s_tir.Schedule(func, error_render_level="fast")
    for block in sch.get_child_blocks(sch.get_sblock("root")):
        with contextlib.suppress(s_tir.ScheduleError):  # As for a sum, or a block that writes an output.
            sch.compute_inline(block)
    root = sch.mod["main"].body.block
    kernels = [_threaded(nest, group) for nest in tirx.stmt_list(root.body)]
    if None in kernels:
        return None
    whole = s_tir.SBlock([], [], [], root.name_hint, s.together(*kernels), None, root.alloc_buffers)
    return sch.mod["main"].with_body(s_tir.SBlockRealize([], True, whole))


def _threaded(nest: tirx.Stmt, group: int) -> tirx.Stmt | None:
    while isinstance(nest, tirx.For):
        nest = nest.body
    if not isinstance(nest, s_tir.SBlockRealize) or find(nest.block.body, tirx.For) or not nest.block.writes:
        return None
    block = nest.block
    spatial, summed = (
        [axis for axis in block.iter_vars if axis.iter_type == kind]
        for kind in (tirx.IterVar.DataPar, tirx.IterVar.CommReduce)
    )
    if len(spatial) + len(summed) < len(block.iter_vars):
        return None
    extents = [sizes.of(axis.dom.extent) for axis in spatial]
    work = block.body
    for axis in reversed(summed):
        work = tirx.For(axis.var, axis.dom.min, axis.dom.extent, tirx.ForKind.SERIAL, work)
    work = work if block.init is None else s.together(block.init, work)

    def element(number: s.Expr) -> tirx.Stmt:
        places = {axis.var: place for axis, place in zip(spatial, s.unravel(number, extents), strict=True)}
        return s.when([number < math.prod(extents)], s.substitute(work, places))

    return s.launch(
        -(-math.prod(extents) // group), group, lambda outer, inner: element(outer * group + inner)
    )


@tvm.transform.module_pass(opt_level=0, name="farm.SkipEmptyLaunches")
def skip_empty_launches(mod: IRModule, context: tvm.transform.PassContext) -> IRModule:
    """For an open size of 0, the runtime would launch one block all the same, which may check no bounds."""
    tags = {
        str(func.attrs["global_symbol"]): list(map(str, func.attrs["tirx.kernel_launch_params"]))
        for func in mod.functions.values()
        if "tirx.kernel_launch_params" in func.attrs
    }

    def guarded(statement: tirx.Evaluate) -> tirx.Stmt:
        call = statement.value
        is_named = operator_name(call) and call.args and isinstance(call.args[0], ir.StringImm)
        own = tags.get(call.args[0].value, ()) if is_named else ()
        extents = zip(own, list(call.args)[-len(own) :], strict=True) if own else ()
        some = [size > 0 for tag, size in extents if "blockIdx" in tag and not isinstance(size, tirx.IntImm)]
        return s.when(some, statement) if some else statement

    for name, func in mod.functions_items():
        if "tirx.kernel_launch_params" not in func.attrs:
            mod[name] = func.with_body(tvm_ffi.structural_map(func.body, (tirx.Evaluate, guarded)))
    return mod
