"""Branches and loops that the device decides. Each body is a Relax function of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import ir, relax

from farm.compiler import sizes, weights
from farm.compiler.frontend.onnx_graph.scopes import Scope
from farm.compiler.frontend.onnx_graph.values import Graph, Refused, Value, concat, constant, integers
from farm.compiler.sizes import Size

MOST_ROUNDS = 1 << 40
"""A loop with no limit, or a higher one, gets this one, which it cannot reach in days."""

Body = Callable[[Sequence[Size], Sequence[Value]], Sequence[Any]]
"""Gives a function's results from the sizes and the tensors that it is called with."""


@dataclass(frozen=True)
class _Kind:
    shape: tuple[Size | None, ...]
    """None stands for a size that only the tensor itself tells."""
    dtype: str

    def including(self, other: _Kind) -> _Kind:
        if (len(self.shape), self.dtype) != (len(other.shape), other.dtype):
            raise Refused("a result's rank or type depends on the data")
        return _Kind(
            tuple(a if a == b else None for a, b in zip(self.shape, other.shape, strict=True)), self.dtype
        )

    @property
    def type(self) -> relax.TensorType:
        return relax.TensorType(dtype=self.dtype, ndim=len(self.shape))


@dataclass(frozen=True)
class _Function:
    name: ir.GlobalVar
    symbols: Sequence[ir.Var]
    captured: Sequence[relax.Var]
    results: Sequence[_Kind]

    def call(self, graph: Graph, numbers: Sequence[Size] = (), values: Sequence[Value] = ()) -> relax.Expr:
        scope = graph.scope
        if scope.weights is None:
            scope.weights = graph.builder.emit(weights.of_subgraphs())
        shape = relax.ShapeExpr([*self.symbols, *map(sizes.expression, numbers)])
        tensors = [*(each.expr for each in values), *map(scope.reach, self.captured)]
        return ir.Call(self.name, [scope.weights, shape, *tensors])


def choose(condition: Value, *branches: Callable[[], Sequence[Any]]) -> list[Value]:
    """Run the first branch if the condition holds, and else the second."""
    graph = condition.graph
    if condition.known is not None:
        return list(branches[0 if condition.known.item() else 1]())
    first, second = (_written(graph, lambda *_, run=each: run()) for each in branches)
    kinds = list(map(_Kind.including, first.results, second.results))
    flag = (
        condition.reshape().expr if condition.sizes is None else sizes.expression(condition.sizes.item()) > 0
    )
    return _received(graph, relax.If(flag, first.call(graph), second.call(graph)), kinds)


def repeat(
    count: Size, state: Sequence[Any], body: Callable[[Value, Sequence[Value]], Sequence[Any]]
) -> list[Value]:
    """Run `body` up to `count` times, while the first value of the state is true.

    `body` gets the round's number and the state. It gives the next state, and then further values, which
    the result holds stacked, after the last state.

    The VM has no loops, and a call for each round would overflow its stack. So a function calls itself on
    each half of the rounds.
    """
    graph, carried = state[0].graph, len(state)

    def one_round(numbers: Sequence[Size], values: Sequence[Value]) -> list[Value]:
        results = _tensors(body(constant(graph, integers(numbers[0])), values))
        return [*results[:carried], *(each.reshape(1, *each.shape) for each in results[carried:])]

    kinds = [_Kind(each.shape, each.dtype) for each in _tensors(state)]
    while True:
        step = _written(graph, one_round, [0], kinds)
        if (wider := list(map(_Kind.including, kinds, step.results))) == kinds:
            break
        kinds = wider
    stacks = [_Kind((None, *each.shape[1:]), each.dtype) for each in step.results[carried:]]
    loop = replace(step, results=[*kinds, *stacks])

    def run(function: _Function, numbers: Sequence[Size], values: Sequence[Value]) -> list[Value]:
        return _received(graph, function.call(graph, numbers, values), function.results)

    def rounds(numbers: Sequence[Size], values: Sequence[Value]) -> list[Value]:
        first, many = numbers
        for each in step.captured:  # This keeps the parameters in the order that was declared.
            graph.scope.reach(each)

        def halves() -> list[Value]:
            early = run(loop, [first, many // 2], values)

            def rest() -> list[Value]:
                late = run(loop, [first + many // 2, many - many // 2], early[:carried])
                pairs = zip(early[carried:], late[carried:], strict=True)
                return [*late[:carried], *(concat(pair, 0) for pair in pairs)]

            return choose(early[0], rest, lambda: early)

        return choose(constant(graph, integers(many)) > 1, halves, lambda: run(step, [first], values))

    loop = replace(loop, name=_declared(graph, step, 2))
    whole = _written(graph, rounds, [0, 1], kinds)
    graph.builder.update_func(loop.name, graph.builder.get()[whole.name])

    def no_rounds() -> list[Value]:
        shapes = ([size or 0 for size in kind.shape] for kind in stacks)
        return [
            *state,
            *(state[0].like(0).cast(k.dtype).expand(*s) for k, s in zip(stacks, shapes, strict=True)),
        ]

    starts = state[0].op("And", constant(graph, integers(count)) > 0)
    return choose(starts, lambda: run(loop, [0, count], state), no_rounds)


def _written(graph: Graph, body: Body, least: Sequence[int] = (), kinds: Sequence[_Kind] = ()) -> _Function:
    """Write a function of sizes that are at `least` these, and of tensors of these `kinds`."""
    builder, outer, failure = graph.builder, graph.scope, None
    tensors = [relax.Var("given", kind.type) for kind in kinds]
    scope = graph.scope = Scope(list(outer.symbols), relax.Var("weights", relax.AnyType()))
    numbers = [graph.symbol(low) for low in least]
    shape = relax.Var("sizes", relax.ShapeType(scope.symbols))
    with builder.function(builder.get_unique_name("subgraph"), pure=False, private=True):
        try:
            given = [
                graph.emit(builder.match_cast(x, _sized(graph, kind)))
                for x, kind in zip(tensors, kinds, strict=True)
            ]
            results = _tensors(body(numbers, given))
            returned = [each.expr for each in results]
        except Exception as error:  # The builder can go on only once the function has been ended.
            failure, returned = error, []
        parameters = [scope.weights, shape, *tensors, *scope.captured.values()]
        name = builder.emit_func_output(relax.Tuple(returned), parameters)
    graph.scope = outer
    if failure:
        raise failure
    found = [_Kind(tuple(s if outer.knows(s) else None for s in each.shape), each.dtype) for each in results]
    return _Function(name, list(outer.symbols), list(scope.captured), found)


def _declared(graph: Graph, like: _Function, numbers: int) -> ir.GlobalVar:
    """Name a function that is yet to be written, with the tensors of `like` and this many sizes."""
    first, _, *tensors = graph.builder.get()[like.name].params
    shape = relax.ShapeType([*like.symbols, *(sizes.symbol("n").asobject() for _ in range(numbers))])
    name = graph.builder.get_unique_name("loop")
    returned = ir.TupleType([kind.type for kind in like.results])
    empty = relax.Function.create_empty([first, relax.Var("sizes", shape), *tensors], returned, is_pure=False)
    return graph.builder.add_func(empty.with_attr("farm.declared", name), name)


def _received(graph: Graph, results: relax.Expr, kinds: Sequence[_Kind]) -> list[Value]:
    types = [_sized(graph, kind) for kind in kinds]
    whole = graph.builder.match_cast(graph.builder.emit(results), ir.TupleType(types))
    return [graph.emit(relax.TupleGetItem(whole, place)) for place in range(len(kinds))]


def _sized(graph: Graph, kind: _Kind) -> relax.TensorType:
    return relax.TensorType([graph.symbol() if size is None else size for size in kind.shape], kind.dtype)


def _tensors(values: Sequence[Any]) -> list[Value]:
    if not all(isinstance(each, Value) for each in values):
        raise Refused("the device cannot pass a sequence from one round or branch to the next")
    return list(values)
