"""From a program to its kernels: PrimFuncs that are fused but not yet scheduled."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import tvm
from tvm import IRModule, ir, relax, tirx

from farm.compiler import (
    float16_range,
    inspection,
    interpolation,
    layout,
    precision,
    recurrence,
    rewrite,
    special_values,
    transposed_product,
    winograd,
)
from farm.compiler.cpu import lowering
from farm.compiler.gpu import lowering as gpu_lowering
from farm.compiler.program import MAIN, Program
from farm.compiler.quantized import lowering as quantized
from farm.compiler.quantized import words
from farm.core.lab.device import Backend
from farm.core.lab.platform import Platform
from farm.core.runs.stages import Stages
from farm.core.runs.workload import Compute, Schedule
from farm.workloads.tensors import Array


@dataclass(frozen=True)
class Fused:
    mod: IRModule
    """The kernels, and for a model the Relax function that calls them."""
    calls: dict[str, int]
    """How often each kernel is called, in the order of first calls."""
    weights: tuple[Array, ...] = ()


def fuse(
    program: Program,
    platform: Platform,
    schedule: Schedule,
    stages: Stages,
    ranks: Mapping[str, int] | None = None,
) -> Fused:
    assert program.mod is not None
    if program.kind == "function":
        return Fused(
            program.mod.clone(), {variable.name_hint: 1 for variable in program.mod.get_global_vars()}
        )
    passes = relax.transform
    target = tvm.target.Target(dict(platform.target))
    with stages("fold"):
        mod = rewrite.apply(passes.ConvertToDataflow(1)(program.mod), rewrite.fold_batch_norm)
        mod = passes.DecomposeOpsForInference()(mod)
        mod = rewrite.apply(mod, rewrite.first_of(rewrite.fold_layouts, float16_range.Widening()))
        mod = rewrite.apply(mod, rewrite.widen_sums)
        mod = quantized.lower(mod, platform)
        if program.compute == Compute.FLOAT16 and platform.backend is not Backend.CPU:
            mod = rewrite.apply(mod, precision.in_float16)
    with stages("lower"), target:
        if platform.backend is Backend.CPU and schedule is not Schedule.NAIVE:
            mod = lowering.lower(mod, platform, program.algorithm, program.compute, ranks or {})
        elif program.algorithm == "winograd":
            mod = rewrite.apply(mod, winograd.channels_first)
        elif schedule is not Schedule.NAIVE and "mali" not in target.keys:
            mod = gpu_lowering.lower(mod)
        elif schedule is not Schedule.NAIVE:
            mod = rewrite.apply(rewrite.apply(mod, layout.channels_first), rewrite.fold_layouts)
            mod = rewrite.apply(mod, partial(words.lower, {}))
        mod = rewrite.apply(
            mod, rewrite.first_of(interpolation.lower, recurrence.unroll, special_values.correct)
        )
        mod = rewrite.apply(mod, transposed_product.fuse)
        mod = relax.backend.DispatchSortScan()(relax.backend.DispatchSampling()(mod))
        mod = passes.AnnotateTIROpPattern()(passes.LegalizeOps()(mod))
    with stages("fold"):
        mod = passes.FoldConstant()(mod)
    with stages("fuse"), target:
        for step in (
            passes.FuseOps,
            passes.FuseTIR,
            passes.RewriteDataflowReshape,
            passes.DeadCodeElimination,
        ):
            mod = step()(mod)
        mod, weights = _detach_weights(mod)
        return Fused(mod, _count_calls(mod), weights)


@relax.expr_functor.mutator
class _WeightDetacher(relax.PyExprMutator):
    def __init__(self, mod: IRModule) -> None:
        super().__init__(mod)
        self.parameters: dict[ir.GenericConst, relax.Var] = {}

    def visit_generic_const_(self, value: ir.GenericConst) -> relax.Expr:
        if not isinstance(value.ty, relax.TensorType) or not value.ty.ndim:
            return value
        return self.parameters.setdefault(value, relax.Var(f"p_{len(self.parameters)}", value.ty))


def _detach_weights(mod: IRModule) -> tuple[IRModule, tuple[Array, ...]]:
    """Make the constants one last tuple argument, so that they travel as files and not in the library."""
    main = mod[MAIN].without_attr("num_input")
    detacher = _WeightDetacher(mod)
    body = detacher.visit_expr(main).body
    parameters = [*main.params, *detacher.parameters.values()]
    mod[MAIN] = relax.Function(parameters, body, main.ret_ty, main.is_pure, main.attrs)
    if detacher.parameters:
        mod[MAIN] = mod[MAIN].with_attr("num_input", len(main.params))
        mod = relax.transform.BundleModelParams()(mod)
    return mod, tuple(np.from_dlpack(weight.value) for weight in detacher.parameters)


def _count_calls(mod: IRModule) -> dict[str, int]:
    counts = Counter(
        call.args[0].name_hint
        for function in mod.functions.values()
        if isinstance(function, relax.Function)
        for call in inspection.calls(function)
        if call.args and isinstance(call.args[0], ir.GlobalVar)
    )
    kernels = [
        variable.name_hint for variable, func in mod.functions_items() if isinstance(func, tirx.PrimFunc)
    ]
    return {name: counts[name] or 1 for name in [*counts, *kernels] if name in kernels}
