"""Recognises an LSTM that clips its cell. ONNX's operator cannot, so such a layer comes as a Scan."""

from __future__ import annotations

from typing import Any

import onnx

from farm.compiler import recurrence, sizes
from farm.compiler.frontend.onnx_graph.operators import control
from farm.compiler.frontend.onnx_graph.values import Node, Rule, concat
from farm.workloads.tensors import Array

_GATE = "Split.{}(Add(MatMul(in0, const), in2))"
_ADMIT, _SHOW, _KEEP, _CANDIDATE = map(_GATE.format, range(4))
_CELL = f"Clip(Add(Mul(Sigmoid({_KEEP}), in1), Mul(Sigmoid({_ADMIT}), Tanh({_CANDIDATE}))), const, const)"
_HIDDEN = f"Mul(Sigmoid({_SHOW}), Tanh({_CELL}))"
_MOST_NODES = 20
"""A formula repeats what its nodes share, so that of a larger body could be huge."""


def _scan(node: Node) -> tuple[Any, ...]:
    unrolled = tuple(control.RULES["Scan"](node))
    if (found := _constants(node)) is None or unrolled[2].known is not None:
        return unrolled
    (_, cell, whole), (hidden, first_cell, weighted) = unrolled, node.inputs
    if whole.rank != 3 or whole.dtype != "float32" or sizes.is_open(*whole.shape):
        return unrolled
    (times, items, width), (matrix, limit) = whole.shape, found
    (backwards,) = directions = node.get("scan_input_directions", [0])
    is_plain = directions == node.get("scan_output_directions", [0]) and times <= control.MOST_UNROLLED
    is_plain &= not any([*node.get("scan_input_axes", ()), *node.get("scan_output_axes", ())])
    if not is_plain or matrix.shape != (width, 4 * width) or weighted.shape != (times, items, 4 * width):
        return unrolled
    both = concat([whole, cell.reshape(1, items, width)], 0).reshape(times + 1, 1, items, width)
    states = (each.reshape(1, items, width) for each in (hidden, first_cell))
    operands = [both, weighted, whole.like(matrix[None]), *states]
    both = node.graph.emit(recurrence.call([each.expr for each in operands], [backwards], limit))
    both = both.reshape(times + 1, items, width)
    return both.take(0 if backwards else times - 1), both.take(times), both.slice(0, 0, times)


def _constants(node: Node) -> tuple[Array, float] | None:
    """Return the state's weights and the cell's limit, if the body is that of an LSTM."""
    body = node.get("body")
    if len(body.node) > _MOST_NODES or (len(node.inputs), node.get("num_scan_inputs")) != (3, 1):
        return None
    own = {each.name: each for each in body.initializer}
    formulas = {each.name: f"in{place}" for place, each in enumerate(body.input)}
    operands = {}
    for step in body.node:
        if step.op_type in operands and step.op_type in ("MatMul", "Split", "Clip"):
            return None
        operands[step.op_type] = step
        given = ", ".join(formulas.get(name, "const") for name in step.input)
        for place, name in enumerate(step.output):
            kind = f"{step.op_type}.{place}" if step.op_type == "Split" else step.op_type
            formulas[name] = given if kind == "Identity" else f"{step.domain}{kind}({given})"
    if [formulas.get(each.name) for each in body.output] != [_HIDDEN, _CELL, _HIDDEN]:
        return None
    if {each.name: each.i for each in operands["Split"].attribute} != {"axis": 1, "num_outputs": 4}:
        return None
    matrix, low, high = (
        onnx.numpy_helper.to_array(own[name]) if name in own else node.scope[name].known
        for name in (operands["MatMul"].input[1], *operands["Clip"].input[1:])
    )
    return None if matrix is None or high is None or low != -high else (matrix, float(high))


RULES: dict[str, Rule] = {"Scan": _scan}
