"""Takes a model's constants out of its code, so that they travel as files and lie on the device once."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from tvm import IRModule, ir, relax

from farm.compiler import inspection, rewrite
from farm.compiler.program import MAIN
from farm.workloads.tensors import Array

_OF_SUBGRAPHS = "farm.weights_of_subgraphs"
_RANDOM_STATE = "farm.random_state"
_STATE = np.zeros(4, np.uint32)
"""The seed, and how often numbers have been drawn. Each has its low word first."""


@dataclass(frozen=True)
class Weights:
    arrays: tuple[Array, ...] = ()
    random_state: int | None = None
    """Which of them the random operators change."""


def of_subgraphs() -> relax.Expr:
    """Stand for the weights in the main function. Every other function takes them as its first argument."""
    return relax.call_pure_packed(_OF_SUBGRAPHS, ty_args=relax.AnyType())


def random_state() -> relax.Expr:
    """Stand for the weight that random operators change, which TVM must not take for a constant."""
    return relax.call_pure_packed(_RANDOM_STATE, ty_args=relax.TensorType(_STATE.shape, _STATE.dtype.name))


def detach(mod: IRModule) -> tuple[IRModule, Weights]:
    """Make the constants one last tuple argument of the main function."""
    state, shared = rewrite.as_constant(_STATE), dict[ir.GenericConst, int]()
    for variable, function in mod.functions_items():
        if isinstance(function, relax.Function) and variable.name_hint != MAIN:
            mod[variable] = _InSubgraph(mod, state, shared, function.params[0]).visit_expr(function)
    main = mod[MAIN].without_attr("num_input")
    detacher = _InMain(mod, state, shared)
    body = detacher.visit_expr(main).body
    parameters = [*main.params, *detacher.parameters.values()]
    mod[MAIN] = relax.Function(parameters, body, main.ret_ty, main.is_pure, main.attrs)
    if detacher.parameters:
        mod[MAIN] = mod[MAIN].with_attr("num_input", len(main.params))
        mod = relax.transform.BundleModelParams()(mod)
    arrays = tuple(np.from_dlpack(weight.value) for weight in detacher.parameters)
    return mod, Weights(
        arrays, next((n for n, w in enumerate(detacher.parameters) if w.same_as(state)), None)
    )


def _is_weight(value: ir.GenericConst) -> bool:
    return isinstance(value.ty, relax.TensorType) and bool(value.ty.ndim)


@relax.expr_functor.mutator
class _InSubgraph(relax.PyExprMutator):
    def __init__(
        self, mod: IRModule, state: relax.Expr, shared: dict[ir.GenericConst, int], weights: relax.Var
    ) -> None:
        super().__init__(mod)
        self._state, self._shared, self._weights = state, shared, weights

    def visit_generic_const_(self, value: ir.GenericConst) -> relax.Expr:
        if not _is_weight(value):
            return value
        place = relax.prim_value(self._shared.setdefault(value, len(self._shared)))
        item = relax.call_pure_packed("vm.builtin.tuple_getitem", self._weights, place, ty_args=value.ty)
        return self.builder_.emit(item)

    def visit_call_(self, call: ir.Call) -> relax.Expr:
        if inspection.packed_name(call) == _RANDOM_STATE:
            return self.visit_generic_const_(self._state)
        return self.visit_expr_post_order(call)


@relax.expr_functor.mutator
class _InMain(relax.PyExprMutator):
    def __init__(self, mod: IRModule, state: relax.Expr, shared: dict[ir.GenericConst, int]) -> None:
        super().__init__(mod)
        self._state, self._shared = state, shared
        self.parameters: dict[ir.GenericConst, relax.Var] = {}

    def visit_generic_const_(self, value: ir.GenericConst) -> relax.Expr:
        if not _is_weight(value):
            return value
        return self.parameters.setdefault(value, relax.Var(f"p_{len(self.parameters)}", value.ty))

    def visit_call_(self, call: ir.Call) -> relax.Expr:
        if inspection.packed_name(call) == _RANDOM_STATE:
            return self.visit_generic_const_(self._state)
        if inspection.packed_name(call) == _OF_SUBGRAPHS:
            every = map(self.visit_generic_const_, self._shared)
            return relax.call_pure_packed("vm.builtin.make_tuple", *every, ty_args=relax.AnyType())
        return self.visit_expr_post_order(call)
