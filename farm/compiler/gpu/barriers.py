"""Barriers that a rule places itself.

TVM cannot tell the two halves of a double buffer apart, and would add a second barrier to every step.
"""

from __future__ import annotations

from typing import Any

import tvm
import tvm_ffi
from tvm import IRModule, ir, tirx

from farm.compiler import extremes, inspection
from farm.compiler.gpu import open_sizes

PIPELINE = "farm-gpu"
"""TVM's default lowering pipeline. A kernel with barriers of ours gets no others."""

_SYNC = "tirx.tvm_storage_sync"


def barrier() -> tirx.Stmt:
    """TVM ignores the second argument, which marks it as ours."""
    return tirx.Evaluate(tirx.call_intrin("int32", _SYNC, "shared", "farm"))


def _pipeline() -> tuple[Any, Any, Any]:
    lower, finish_host, finish_device = tirx.get_tir_pipeline("default")
    lower = tvm.transform.Sequential([lower, extremes.keep_nan, open_sizes.skip_empty_launches])
    return lower, finish_host, lambda: tvm.transform.Sequential([_keep_ours, finish_device()])


@tirx.transform.prim_func_pass(opt_level=0, name="farm.KeepOwnBarriers")
def _keep_ours(func: tirx.PrimFunc, mod: IRModule, context: tvm.transform.PassContext) -> tirx.PrimFunc:
    if not any(_is_barrier(each.value, ours=True) for each in inspection.find(func.body, tirx.Evaluate)):
        return func

    def drop(statement: tirx.Evaluate) -> tirx.Stmt:
        return tirx.Evaluate(0) if _is_barrier(statement.value, ours=False) else statement

    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.Evaluate, drop)))


def _is_barrier(value: ir.Expr, ours: bool) -> bool:
    return inspection.operator_name(value) == _SYNC and (len(value.args) == 2) == ours


tirx.register_tir_pipeline(PIPELINE, _pipeline)
