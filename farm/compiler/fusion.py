"""From a program to its kernels: PrimFuncs that are fused but not yet scheduled."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import tvm
from tvm import IRModule, ir, relax, tirx

from farm.compiler import (
    float16_range,
    inspection,
    interpolation,
    layers,
    layout,
    precision,
    recurrence,
    rewrite,
    special_values,
    transposed_product,
    weights,
    windows,
    winograd,
)
from farm.compiler.cpu import lowering
from farm.compiler.gpu import lowering as gpu_lowering
from farm.compiler.program import Program
from farm.compiler.quantized import lowering as quantized
from farm.compiler.quantized import words
from farm.compiler.weights import Weights
from farm.core.lab.device import Backend
from farm.core.lab.platform import Platform
from farm.core.runs.layers import LayerMap
from farm.core.runs.stages import Stages
from farm.core.runs.workload import Compute, Schedule


@dataclass(frozen=True)
class Fused:
    mod: IRModule
    """The kernels, and for a model the Relax function that calls them."""
    calls: dict[str, int]
    """How often each kernel is called, in the order of first calls."""
    weights: Weights = field(default_factory=Weights)
    layers: LayerMap | None = None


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
        mod = rewrite.apply(program.mod, rewrite.fold_batch_norm)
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
        mod = rewrite.apply(mod, rewrite.first_of(transposed_product.fuse, windows.lower))
        mod = relax.backend.DispatchSortScan()(relax.backend.DispatchSampling()(mod))
        mod = passes.AnnotateTIROpPattern()(layers.marked(passes.LegalizeOps()(mod)))
    with stages("fold"):
        # Each check and each size that is read from the device ends a block, and nothing fuses across it.
        mod = passes.FoldConstant()(passes.ConvertToDataflow(1)(mod))
    with stages("fuse"), target:
        mod, groups = layers.fused(mod)
        mod = _with_sizes_together(mod)
        for step in (passes.FuseTIR, passes.RewriteDataflowReshape, passes.DeadCodeElimination):
            mod = step()(mod)
        mod, detached = weights.detach(windows.without_copies(mod))
        calls = _count_calls(mod)
        return Fused(mod, calls, detached, layers.layer_map(mod, calls, groups, program.nodes))


@relax.expr_functor.mutator
class _SizeJoiner(relax.PyExprMutator):
    def __init__(self, mod: IRModule, groups: Mapping[ir.GlobalVar, relax.Function]) -> None:
        super().__init__(mod)
        self._groups = groups

    def visit_call_(self, call: ir.Call) -> relax.Expr:
        call = self.visit_expr_post_order(call)
        if not isinstance(call.op, ir.GlobalVar) or (group := self._groups.get(call.op)) is None:
            return call
        (*own, shape), (*given, sizes) = group.params, call.args
        scalars = {place for place, each in enumerate(own) if ir.is_prim_var(each)}
        kind = relax.ShapeType([*(own[place] for place in scalars), *shape.ty.values])
        own = [*(each for place, each in enumerate(own) if place not in scalars), relax.Var("sizes", kind)]
        sizes = relax.ShapeExpr([*(given[place] for place in scalars), *sizes.ty.values])
        joined = relax.Function(own, group.body, group.ret_ty, group.is_pure, group.attrs)
        name = self.builder_.add_func(joined, call.op.name_hint)
        return ir.Call(name, [*(each for place, each in enumerate(given) if place not in scalars), sizes])


def _with_sizes_together(mod: IRModule) -> IRModule:
    """TVM cannot fuse a group that takes some open sizes as scalars and others as a shape."""
    functions = {name: each for name, each in mod.functions_items() if isinstance(each, relax.Function)}
    groups = {
        name: each
        for name, each in functions.items()
        if "Primitive" in each.attrs
        and any(map(ir.is_prim_var, each.params))
        and isinstance(each.params[-1].ty, relax.ShapeType)
    }
    if not groups:
        return mod
    joiner = _SizeJoiner(mod, groups)
    for name in (name for name, each in functions.items() if "Primitive" not in each.attrs):
        joiner.builder_.update_func(name, joiner.visit_expr(functions[name]))
    return relax.transform.DeadCodeElimination()(joiner.builder_.get())


def _count_calls(mod: IRModule) -> dict[str, int]:
    counts = Counter(
        call.args[0].name_hint
        for function in mod.functions.values()
        if isinstance(function, relax.Function)
        for call in inspection.calls(function)
        if call.args and isinstance(call.args[0], ir.GlobalVar)
    )
    kernels = [
        variable.name_hint
        for variable, func in mod.functions_items()
        if isinstance(func, tirx.PrimFunc) and inspection.ON_HOST not in func.attrs
    ]
    return {name: counts[name] or 1 for name in [*counts, *kernels] if name in kernels}
