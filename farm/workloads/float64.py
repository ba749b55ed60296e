"""Computes a model in float64, to settle a value on which a device and the usual reference disagree.

A runtime's own functions are approximations: onnxruntime's sigmoid, for one, is 5% off near 1e-6.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from farm.core.errors import BuildFailed
from farm.workloads import isolation, onnx_file, onnx_runtime
from farm.workloads.case import Case
from farm.workloads.tensors import Array

SOURCE = "float64"
_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)
_TYPE_ATTRIBUTES = ("to", "dtype")
_SLOWER = 20
"""ONNX's implementation in NumPy may take this many times as long as the usual work of a reference."""


def settled(case: Case, usual_seconds: float) -> Case:
    """Return the case with the outputs that float64 gives, or raise if those cannot be had or trusted."""
    assert case.model is not None and case.reference is not None and case.expected is not None
    path, inputs, reference = case.model, [*case.inputs.values()], case.reference
    exact = isolation.in_child(lambda: runner(path, case.expected or ())(inputs), _SLOWER * usual_seconds)
    # The graph may be a translation, whose own faults float64 would repeat.
    for ours, theirs in zip(exact, case.expected, strict=True):
        reach = reference.tolerance if ours.dtype.kind == "f" else 0
        is_alike = ours.shape == theirs.shape
        if not is_alike or (
            reference.source != "onnxruntime" and not np.allclose(ours, theirs, reach, reach)
        ):
            raise BuildFailed(f"float64 differs from {reference.source} by more than its rounding")
    return case.expecting(exact, replace(reference, source=SOURCE))


def runner(path: Path, like: Sequence[Array]) -> Callable[[Sequence[Array]], list[Array]]:
    """Return what runs the model, and rounds its outputs to the types of `like`."""
    model = onnx.load(path)
    _widen(model)
    names = [value.name for value in model.graph.input]

    def run(inputs: Sequence[Array]) -> list[Array]:
        wide = [each.astype(np.float64) if each.dtype.kind == "f" else each for each in inputs]
        with np.errstate(all="ignore"):
            outputs = onnx_runtime.outputs_by_definition(model, dict(zip(names, wide, strict=True)))
            return [got.astype(each.dtype) for got, each in zip(outputs, like, strict=True)]

    return run


def _widen(model: onnx.ModelProto) -> None:
    graphs = list(onnx_file.graphs(model.graph))
    nodes = [node for part in (*graphs, *model.functions) for node in part.node]
    attributes = [attribute for node in nodes for attribute in node.attribute]
    for tensor in [*(each for graph in graphs for each in graph.initializer), *(a.t for a in attributes)]:
        if tensor.data_type in _FLOATS:
            wide = onnx.numpy_helper.to_array(tensor).astype(np.float64)
            tensor.CopyFrom(onnx.numpy_helper.from_array(wide, tensor.name))
    for attribute in attributes:
        if attribute.name in _TYPE_ATTRIBUTES and attribute.i in _FLOATS:
            attribute.i = onnx.TensorProto.DOUBLE
        elif attribute.name in ("value_float", "value_floats"):
            wide = np.asarray(onnx.helper.get_attribute_value(attribute), np.float64)
            attribute.CopyFrom(onnx.helper.make_attribute("value", onnx.numpy_helper.from_array(wide)))
    for node in nodes:
        if node.op_type == "ConstantOfShape" and not node.attribute:
            node.attribute.append(
                onnx.helper.make_attribute("value", onnx.numpy_helper.from_array(np.zeros(1)))
            )
