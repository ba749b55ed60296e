"""RNN, GRU and LSTM. All inputs are multiplied at once, and both directions step side by side."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from farm.compiler import recurrence
from farm.compiler.frontend.onnx_graph import matching
from farm.compiler.frontend.onnx_graph.operators import control
from farm.compiler.frontend.onnx_graph.values import Node, Refused, Rule, Value, concat, counting
from farm.compiler.sizes import Size, is_open
from farm.workloads.tensors import Array

Activation = Callable[[Value], Value]
Step = Callable[[Value, Sequence[Value]], Sequence[Value]]
"""From one time's weighted inputs and the states to the next states, all by direction and item."""

_PARAMETERS = {
    "Affine": {"alpha": 1.0, "beta": 0.0},
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "ScaledTanh": {"alpha": 1.0, "beta": 1.0},
    "ThresholdedRelu": {"alpha": 1.0},
    **{name: {} for name in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")},
}


def _activate(name: str, settings: dict[str, float], x: Value) -> Value:
    if name == "Affine":
        return x * settings["alpha"] + settings["beta"]
    if name == "ScaledTanh":
        return (x * settings["beta"]).op("Tanh") * settings["alpha"]
    return x.op(name, **settings)


def _activations(node: Node, *defaults: str) -> list[Activation]:
    spelled = {name.lower(): name for name in _PARAMETERS}
    given = {key: iter(node.get(f"activation_{key}", ())) for key in ("alpha", "beta")}
    found = []
    for name in (spelled[each.lower()] for each in node.get("activations") or defaults):
        found.append((name, {key: next(given[key], value) for key, value in _PARAMETERS[name].items()}))
    if node.inputs[1].shape[0] > 1 and found[len(defaults) :] not in ([], found[: len(defaults)]):
        raise Refused("its two directions have different activations")
    return [functools.partial(_activate, *each) for each in found[: len(defaults)]]


def _clipped(node: Node, x: Value) -> Value:
    return x.op("Clip", -node.get("clip"), node.get("clip")) if node.get("clip") else x


def _biases(node: Node) -> list[Value]:
    """Of the inputs and of the states."""
    weights, bias = node.inputs[1], node.operands(4)[3]
    bias = bias or weights.like(np.zeros((weights.shape[0], 2 * weights.shape[1]), weights.dtype))
    return list(bias.reshape(weights.shape[0], 1, -1).parts(2, 2))


def _unrolled(
    node: Node, step: Step, bias: Value, initial: Sequence[Any], late_bias: Value | None = None
) -> tuple[Value, ...]:
    x, weights, matrices, _, lengths = node.operands(5)
    batch_first = bool(node.get("layout"))
    x = x.move(0, 1) if batch_first else x
    (times, items, _), (directions, _, width) = x.shape, matrices.shape
    zeros = x.like(0).expand(directions, items, width)
    states: Sequence[Value] = [zeros if s is None else s.move(0, 1) if batch_first else s for s in initial]
    weighted = x.reshape(times * items, -1) @ weights.move(1, 2) + bias
    weighted = weighted.reshape(directions * times, items, -1)
    backwards = np.array([node.get("direction") == "reverse", True][:directions])
    if is_open(times, items) or times > control.MOST_UNROLLED:
        states = [matching.of_shape(each, zeros.shape) for each in states]
        whole, *states = _looped(node, step, weighted, states, backwards, times)
        return (
            (whole.move(2, 0), *(state.move(0, 1) for state in states)) if batch_first else (whole, *states)
        )
    order = np.where(backwards, np.arange(times)[::-1, None], np.arange(times)[:, None])
    lengths = None if lengths is None or np.all(lengths.known == times) else lengths.reshape(-1, 1)
    outputs, first = [], states
    for now in order:
        following = step(weighted.take(now + np.arange(directions) * times), states)
        if lengths is not None:
            running = lengths > now.astype(np.int32).reshape(-1, 1, 1)
            following = [new.where(running, old) for new, old in zip(following, states, strict=True)]
        outputs.append(following[0] if lengths is None else following[0].where(running, 0))
        states = following
    whole = concat(outputs, 0)
    if backwards.any():
        whole = whole.take((order * directions + np.arange(directions)).ravel())
    whole = whole.reshape(times, directions, items, width)
    if lengths is None and _is_usual(node):
        both = concat([whole, states[-1].reshape(1, *zeros.shape)], 0)
        operands = [both, weighted, matrices.move(1, 2), first[0], late_bias or first[1]]
        both = node.graph.emit(recurrence.call([each.expr for each in operands], backwards.tolist()))
        whole, ends = both.slice(0, 0, times), order[-1] * directions + np.arange(directions)
        last = both.reshape(-1, items, width)
        states = [last.take(ends), last.slice(0, times * directions, last.shape[0])][: len(states)]
    return (whole.move(2, 0), *(state.move(0, 1) for state in states)) if batch_first else (whole, *states)


def _looped(
    node: Node, step: Step, weighted: Value, states: Sequence[Value], backwards: Array, times: Size
) -> list[Value]:
    """Step through time on the device. Return all the outputs, and the last states."""
    lengths, offsets = node.operands(5)[4], np.arange(len(backwards))

    def places(number: Value) -> Value:
        return (number.like(times - 1) - number).where(backwards, number)

    def body(number: Value, old: Sequence[Value]) -> list[Value]:
        now = places(number)
        new = step(weighted.take(now + now.like(offsets) * times), old)
        if lengths is None:
            return [*new, new[0]]
        running = lengths.reshape(-1, 1) > now.cast("int32").reshape(-1, 1, 1)
        return [*(a.where(running, b) for a, b in zip(new, old, strict=True)), new[0].where(running, 0)]

    *last, whole = control.counted(node, times, states, body)
    if backwards.any():
        order = places(counting(node.graph, times).reshape(-1, 1)) * len(backwards) + offsets
        whole = whole.reshape(times * len(backwards), *whole.shape[2:]).take(order)
    return [whole, *last]


def _is_usual(node: Node) -> bool:
    """Whether it is what `farm.compiler.recurrence` describes."""
    gates = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"]}.get(node.operator, [])
    given = [name.lower() for name in node.get("activations") or gates]
    return (
        bool(node.get("linear_before_reset") if node.operator == "GRU" else gates)
        and given[: len(gates)] == gates
        and node.inputs[0].dtype == "float32"
        and node.inputs[0].known is None
        and not (node.get("clip") or node.get("input_forget") or node.operands(8)[7])
    )


def _rnn(node: Node) -> tuple[Value, ...]:
    (activate,), matrices = _activations(node, "Tanh"), node.inputs[2].move(1, 2)
    of_inputs, of_states = _biases(node)

    def step(x: Value, states: Sequence[Value]) -> list[Value]:
        return [activate(_clipped(node, states[0] @ matrices + x))]

    return _unrolled(node, step, of_inputs + of_states, node.operands(6)[5:])


def _gru(node: Node) -> tuple[Value, ...]:
    gate, activate = _activations(node, "Sigmoid", "Tanh")
    matrices, width = node.inputs[2].move(1, 2), node.inputs[2].shape[2]
    of_gates, of_candidate = matrices.slice(2, 0, 2 * width), matrices.slice(2, 2 * width, 3 * width)
    of_inputs, of_states = _biases(node)
    late_bias = of_states.slice(2, 2 * width, 3 * width)
    resets_late = node.get("linear_before_reset")

    def step(x: Value, states: Sequence[Value]) -> list[Value]:
        (hidden,), given = states, x.parts(2, 3)
        fed = (hidden @ matrices).parts(2, 3) if resets_late else (hidden @ of_gates).parts(2, 2)
        update, reset = (gate(_clipped(node, given[n] + fed[n])) for n in (0, 1))
        recalled = (
            reset * (fed[2] + late_bias) if resets_late else (reset * hidden) @ of_candidate + late_bias
        )
        candidate = activate(_clipped(node, recalled + given[2]))
        return [candidate + update * (hidden - candidate)]

    early_bias = of_states.slice(2, 0, 2 * width).pad(2, 0, width)
    return _unrolled(node, step, of_inputs + early_bias, node.operands(6)[5:], late_bias)


def _lstm(node: Node) -> tuple[Value, ...]:
    gate, activate, finish = _activations(node, "Sigmoid", "Tanh", "Tanh")
    matrices, peepholes = node.inputs[2].move(1, 2), node.operands(8)[7]
    peeps = peepholes and peepholes.reshape(peepholes.shape[0], 1, -1).parts(2, 3)
    of_inputs, of_states = _biases(node)

    def step(x: Value, states: Sequence[Value]) -> list[Value]:
        hidden, cell = states
        sums = (hidden @ matrices + x).parts(2, 4)

        def opened(number: int, seen: Value) -> Value:
            return gate(_clipped(node, sums[number] + (peeps and peeps[number] * seen)))

        admit = opened(0, cell)
        keep = admit.like(1) - admit if node.get("input_forget") else opened(2, cell)
        cell = keep * cell + admit * activate(_clipped(node, sums[3]))
        return [opened(1, cell) * finish(cell), cell]

    return _unrolled(node, step, of_inputs + of_states, node.operands(7)[5:])


RULES: dict[str, Rule] = {"GRU": _gru, "LSTM": _lstm, "RNN": _rnn}
