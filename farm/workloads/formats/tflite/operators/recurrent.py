"""Recurrent layers. They are computed in floats, also where LiteRT has integer kernels for them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from farm.core.errors import Unsupported
from farm.workloads.formats.tflite.graph import Value, concat
from farm.workloads.formats.tflite.layer import Layer, Rule, Stored

Step = Callable[[Value, Sequence[Value]], Sequence[Value]]
"""Takes one time's weighted input and the states, and gives the next states. The first is the output."""

_INTEGER_ERROR = 2.0**-5
"""LiteRT's integer kernels round the input, the gates and the state at each step."""
_NORM_EPSILON = 1e-8
_ONNX_GATES = (0, 3, 1, 2)
"""The file's order is input, forget, cell and output."""


def _optional(layer: Layer, place: int) -> Value | None:
    found = layer.optional(place)
    return found.folded() if found and 0 not in found.value.sizes else None


def _by_time(layer: Layer, x: Value) -> Value:
    """Swap the first two axes of an input or output, unless time comes first in the file as well."""
    return x if layer.option("timeMajor", True) else x.permute(1, 0, 2)


def _scanned(step: Step, weighted: Value, states: Sequence[Value], backwards: bool) -> Value:
    graph = weighted.graph
    inner = [Value(graph, each.dtype, each.shape) for each in states]
    now = Value(graph, weighted.dtype, weighted.sizes[1:])
    outer = graph.open([*inner, now])
    following = step(now, inner)
    body = graph.close([*following, following[0]], outer)
    whole = Value(graph, weighted.dtype, (*weighted.sizes[:2], states[0].sizes[1]))
    directions = {f"scan_{side}_directions": [int(backwards)] for side in ("input", "output")}
    outputs = [*(Value(graph, each.dtype, each.shape) for each in states), whole]
    graph.append("Scan", [*states, weighted], outputs, body=body, num_scan_inputs=1, **directions)
    return whole


def _state(layer: Layer, place: int, x: Value, width: int | None) -> Value:
    """Return a state for the batch that `x` has, which is open where the file's variable is not."""
    assert width is not None
    if layer.sources[place].isVariable:
        return x.like(0).expand(x.size(1), width)
    return layer.real(place).reshape(-1, width)


def _rnn(layer: Layer, x: Value, first: int, backwards: bool = False) -> Value:
    weights, matrix, bias = (layer.stored(first + n).folded() for n in range(3))
    recurrent = matrix.permute(1, 0)

    def step(now: Value, states: Sequence[Value]) -> list[Value]:
        return [layer.activated(states[0] @ recurrent + now)]

    state = _state(layer, first + 3, x, matrix.sizes[0])
    return _scanned(step, x @ weights.permute(1, 0) + bias, [state], backwards)


def _lstm(layer: Layer, x: Value, first: int, state: int, backwards: bool = False) -> Value:
    given = [_optional(layer, first + n) for n in range(17)]
    norms = [_optional(layer, 20 + n) if len(layer.inputs) == 24 else None for n in range(4)]
    peepholes, (projection, projection_bias) = (*given[8:10], None, given[10]), given[15:]
    gates = [gate for gate in _ONNX_GATES if given[gate]]  # Without an input gate, it is 1 - forget.
    weights, matrices, biases = (
        concat([each for gate in gates if (each := given[start + gate])], 0) for start in (0, 4, 11)
    )
    width, is_diagonal = layer.raw(first + 1).sizes[0], layer.option("diagonalRecurrentTensors")
    assert width is not None
    states = [
        _state(layer, state, x, projection.sizes[0] if projection else width),
        _state(layer, state + 1, x, width),
    ]
    limit, output, cell_scales = layer.option("cellClip"), layer.outputs[0], layer.stored(state + 1).scales
    if cell_scales:
        limit = min(limit or np.inf, float(cell_scales.scale) * np.iinfo(np.int16).max)
    is_tanh = layer.option("fusedActivationFunction") == schema.ActivationFunctionType.TANH
    if is_tanh and layer.sources[state + 1].isVariable and (x.sizes[0] or np.inf) <= limit:
        limit = 0  # From zero, the cell grows by at most one a step.
    if (
        is_tanh
        and len(gates) == 4
        and not any((limit, is_diagonal, projection, output.scales, *peepholes, *norms))
    ):
        both = concat([biases, biases.like(np.zeros(4 * width, np.float32))], 0)
        operands = [each.unsqueeze(0) for each in (weights, matrices, both, *states)]
        direction = "reverse" if backwards else "forward"
        return x.op(
            "LSTM", *operands[:3], None, *operands[3:], hidden_size=width, direction=direction
        ).squeeze(1)
    recurrent = matrices if is_diagonal else matrices.permute(1, 0)

    def step(now: Value, states: Sequence[Value]) -> list[Value]:
        hidden, cell = states
        sums = (concat([hidden] * len(gates), 1) * recurrent if is_diagonal else hidden @ recurrent) + now
        parts = sums.ops("Split", count=len(gates), axis=1, num_outputs=len(gates))

        def summed(gate: int, seen: Value) -> Value:
            own = parts[gates.index(gate)] + ((peephole := peepholes[gate]) and peephole * seen)
            if norm := norms[gate]:
                return own.op("LayerNormalization", norm, given[11 + gate], epsilon=_NORM_EPSILON)
            return own

        keep = summed(1, cell).op("Sigmoid")
        admit = summed(0, cell).op("Sigmoid") if 0 in gates else 1 - keep
        cell = _clipped(keep * cell + admit * layer.activated(summed(2, cell)), limit)
        hidden = summed(3, cell).op("Sigmoid") * layer.activated(cell)
        if projection:
            hidden = _clipped(hidden @ projection.permute(1, 0) + projection_bias, layer.option("projClip"))
        return [Stored(output.store(hidden), output.scales).real(), cell]

    weighted = x @ weights.permute(1, 0) + (None if any(norms) else biases)
    return _scanned(step, weighted, states, backwards)


def _clipped(x: Value, limit: float) -> Value:
    return x.op("Clip", -limit, limit) if limit > 0 else x


def _marked(layer: Layer, result: Value) -> Value:
    is_rounded = any(each and each.scales for each in layer.inputs)
    return result.approximate(_INTEGER_ERROR) if is_rounded else result


def _one_way(run: Callable[[Layer, Value], Value]) -> Rule:
    def rule(layer: Layer) -> Value:
        if layer.option("kernelType"):
            raise Unsupported("it has the basic kernel, which converters stopped writing in 2019")
        if (x := layer.real()).rank == 2:
            return _marked(layer, run(layer, x.unsqueeze(0)).squeeze(0))
        return _marked(layer, _by_time(layer, run(layer, _by_time(layer, x))))

    return rule


def _both_ways(run: Callable[[Layer, Value, bool], Value], auxiliary: int) -> Rule:
    """An auxiliary input without weights of its own is what the backward direction reads."""

    def rule(layer: Layer) -> list[Value]:
        if any(_optional(layer, place) for place in range(auxiliary + 1, len(layer.inputs))):
            raise Unsupported("it has weights for an auxiliary input")
        inputs = (layer.real(), _optional(layer, auxiliary) or layer.real())
        both = [_by_time(layer, run(layer, _by_time(layer, x), bool(n))) for n, x in enumerate(inputs)]
        return [
            _marked(layer, each) for each in ([concat(both, 2)] if layer.option("mergeOutputs") else both)
        ]

    return rule


def _svdf(layer: Layer) -> Value:
    features, times, bias = layer.stored(1).folded(), layer.stored(2).folded(), _optional(layer, 3)
    filters, memory = times.all_sizes()
    newest = (layer.real() @ features.permute(1, 0)).unsqueeze(2)
    earlier = layer.real(4).reshape(-1, filters, memory).slice({2: (1, memory, 1)})
    sums = (concat([earlier, newest], 2) * times).reshape(
        -1, filters // layer.option("rank"), memory * layer.option("rank")
    )
    result = sums.reduce("Sum", [2]) + bias
    return _marked(layer, result if layer.outputs[0].scales else layer.activated(result))


RULES: dict[str, Rule] = {
    **dict.fromkeys(("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN"), _one_way(lambda layer, x: _rnn(layer, x, 1))),
    **dict.fromkeys(
        ("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"), _one_way(lambda layer, x: _lstm(layer, x, 1, 18))
    ),
    "BIDIRECTIONAL_SEQUENCE_LSTM": _both_ways(
        lambda layer, x, back: _lstm(layer, x, 18 if back else 1, 37 if back else 35, back), 39
    ),
    "BIDIRECTIONAL_SEQUENCE_RNN": _both_ways(
        lambda layer, x, back: _rnn(layer, x, 5 if back else 1, back), 9
    ),
    "SVDF": _svdf,
}
