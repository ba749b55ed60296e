"""Searches for inputs on which a model takes other branches, or finds other sizes, than on its own."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx

from farm.workloads import deciders, onnx_file, onnx_inputs, onnx_runtime, tensors
from farm.workloads.tensors import Array

_MOST_TRIED, _MOST_KEPT = 32, 4
_LOUD = 4
_SUMS = {"Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum"}
_ROUNDING, _STEADY = 1e-6, 1e-4

Inputs = Mapping[str, Array]


def other_inputs(model: Path, own: Inputs) -> Iterator[tuple[str, Inputs]]:
    """Yield a few, each with the words that tell it from the model's `own`."""
    whole = onnx.load(model, load_external_data=False)
    graph = whole.graph
    found = deciders.decisions(graph)
    nodes = [node for part in onnx_file.graphs(graph) for node in part.node]
    outer = {name for node in graph.node for name in node.output}
    # What a loop or a nested node decides cannot be seen from outside, so there any input may be new.
    is_hidden = any(each.node.op_type == "Loop" or each.node.output[0] not in outer for each in found)
    count, conditions = len(graph.output), _show_decisions(graph, found, outer)
    watched = model.with_name("watched.onnx")
    watched.write_bytes(whole.SerializeToString())
    session = onnx_runtime.session(watched)

    def run(inputs: Inputs) -> tuple[object, list[Array]]:
        values = [np.asarray(value) for value in session.run(None, dict(inputs))]
        taken = [value.tobytes() for value in values[count:][:conditions]]
        return (*taken, *(value.shape for value in values)), values[:count]

    has_sums = any(node.op_type in _SUMS for node in nodes)
    seen, new, alike = {run(own)[0]}, list[tuple[str, Inputs]](), list[tuple[str, Inputs]]()
    deciding = [name for name in own if any(name in each.inputs for each in found)]
    for title, inputs in itertools.islice(_candidates(graph, own, deciding), _MOST_TRIED):
        with contextlib.suppress(Exception):  # The model need not take these values.
            course, outputs = run(inputs)
            is_wanted = course not in seen or (is_hidden and len(alike) < _MOST_KEPT)
            if is_wanted and _agree((course, outputs), run(_rounded_otherwise(inputs, has_sums))):
                (alike if course in seen else new).append((title, inputs))
                seen.add(course)
        if len(new) == _MOST_KEPT:
            break
    yield from (new + alike)[:_MOST_KEPT]


def _show_decisions(graph: onnx.GraphProto, found: Sequence[deciders.Decision], outer: set[str]) -> int:
    """Add the branches' conditions as outputs, and then what the nodes give. Return how many conditions."""
    nodes = [each.node for each in found if each.node.output[0] in outer]
    conditions = [node.input[0] for node in nodes if node.op_type == "If"]
    for number, name in enumerate([*conditions, *(node.output[0] for node in nodes)]):
        graph.node.append(onnx.helper.make_node("Identity", [name], [shown := f"farm decision {number}"]))
        graph.output.append(onnx.ValueInfoProto(name=shown))
    return len(conditions)


def _candidates(graph: onnx.GraphProto, own: Inputs, deciding: Sequence[str]) -> Iterator[tuple[str, Inputs]]:
    """One input is changed at a time, since the others may have to stay valid."""
    fresh = onnx_inputs.arrays(
        graph, {name: tensors.describe(array) for name, array in own.items()}, {}, seed=1
    )
    changes = [[(name, *change) for change in _changes(own[name], fresh[name])] for name in deciding]
    for name, how, array in filter(None, itertools.chain(*itertools.zip_longest(*changes))):
        if not np.array_equal(array, own[name]):
            yield f'with {how} in "{name}"', {**own, name: np.asarray(array, own[name].dtype)}


def _changes(own: Array, fresh: Array) -> list[tuple[str, Array]]:
    if own.dtype.kind == "b":
        return [("the opposite", ~own), ("true", np.ones_like(own)), ("false", np.zeros_like(own))]
    if own.dtype.kind != "f":
        small = [(f"{value}s", np.full_like(own, value)) for value in (0, 1, 3)]
        return [("other values", fresh), *small, ("half the values", own // 2)]
    signed = [("negative values", -np.abs(own)), ("positive values", np.abs(own))]
    loud = [("large values", np.abs(fresh) * _LOUD), ("very large values", np.abs(fresh) * _LOUD**4)]
    return [*signed, ("other values", fresh), ("zeros", np.zeros_like(own)), *loud]


def _rounded_otherwise(inputs: Inputs, has_sums: bool) -> Inputs:
    """Even on zeros, sums that are equal in one engine can differ by a rounding in another."""
    generator = np.random.default_rng(0)
    return {
        name: np.asarray(
            array + (np.abs(array) + has_sums) * generator.normal(0, _ROUNDING, array.shape), array.dtype
        )
        if array.dtype.kind == "f"
        else array
        for name, array in inputs.items()
    }


def _agree(first: tuple[object, list[Array]], second: tuple[object, list[Array]]) -> bool:
    """An input on which a rounding changes the answer, as at a tie, would blame an engine that is right."""
    return first[0] == second[0] and all(
        np.allclose(a, b, _STEADY, _STEADY * min(np.abs(a).max(initial=0), 1) or _ROUNDING)
        if a.dtype.kind == "f"
        else np.array_equal(a, b)
        for a, b in zip(first[1], second[1], strict=True)
    )
