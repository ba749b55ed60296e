"""Works around two things that TVM's fusion cannot do with open sizes."""

from __future__ import annotations

from collections.abc import Mapping

import tvm_ffi
from tvm import IRModule, ir, relax

from farm.compiler import inspection
from farm.compiler.statements import OPAQUE


def without_mismatches(mod: IRModule) -> IRModule:
    """TVM cannot fuse a kernel whose operand's size has since become another formula for the same number."""
    graphs = [each for each in mod.functions.values() if isinstance(each, relax.Function)]
    for call in (call for graph in graphs for call in inspection.calls(graph)):
        if inspection.operator_name(call) != "relax.call_tir" or not inspection.has_open_sizes(
            mod[call.args[0]]
        ):
            continue
        func = mod[call.args[0]]
        pairs = [
            each
            for each in zip(call.args[1].fields, func.params, strict=False)
            if not ir.is_prim_expr(each[0])
        ]
        given, own = ([size for pair in pairs for size in pair[side].ty.shape] for side in (0, 1))
        if not tvm_ffi.structural_equal(given, own, map_free_vars=True):
            mod[call.args[0]] = func.with_attr("op_pattern", OPAQUE)
    return mod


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


def with_sizes_together(mod: IRModule) -> IRModule:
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
