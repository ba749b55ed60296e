"""Seeded inputs and their reference, which an export ships so that it holds none of the user's data."""

from __future__ import annotations

from dataclasses import replace

import onnx

from farm.core.errors import BuildFailed
from farm.core.runs.artifact import StandIn
from farm.core.runs.workload import Compute
from farm.workloads import isolation, onnx_inputs, onnx_runtime, references, tensors
from farm.workloads.case import Case
from farm.workloads.formats import untranslated
from farm.workloads.precision import cases
from farm.workloads.tensors import Array


def added_to(case: Case, compute: Compute, usual_seconds: float) -> Case:
    """Return the case with its stand-in, or with the reason why there is none.

    It is made with the build, because a stored run is exported without the model's file.
    """
    assert case.reference is not None
    try:
        seeded = isolation.in_child(lambda: _on_seeded_inputs(case, compute), usual_seconds)
    except BuildFailed as failure:
        return replace(case, reference=replace(case.reference, stand_in=StandIn(failure=str(failure))))
    assert seeded.reference is not None
    stand_in = StandIn(seeded.reference.source, seeded.reference.noise)
    return replace(case, stand_in=seeded, reference=replace(case.reference, stand_in=stand_in))


def seeded_inputs(case: Case) -> dict[str, Array]:
    """Return the inputs that the case's model would get if the user had given none."""
    assert case.model is not None
    graph = cases.graph_of(case.model)
    return onnx_inputs.arrays(graph, dict(zip(cases.input_names(case), case.args, strict=True)), {})


def _on_seeded_inputs(case: Case, compute: Compute) -> Case:
    assert case.model is not None and case.reference is not None and case.expected is not None
    inputs = seeded_inputs(case)
    source, expected = _outputs(case, inputs)
    if tensors.has_nan(expected):
        inputs = {name: tensors.without_sign(array) for name, array in inputs.items()}
        source, expected = _outputs(case, inputs)
    if tensors.has_nan(expected):
        raise BuildFailed("it gives NaN")
    if [array.shape for array in expected] != [array.shape for array in case.expected]:
        raise BuildFailed("its outputs have other sizes")
    reference = replace(case.reference, source=source, noise=())
    return cases.with_noise(Case.on([*inputs.values()], case.model).expecting(expected, reference), compute)


def _outputs(case: Case, inputs: dict[str, Array]) -> tuple[str, list[Array]]:
    assert case.model is not None and case.reference is not None
    if case.reference.source == references.BY_DEFINITION:
        return case.reference.source, onnx_runtime.outputs_by_definition(onnx.load(case.model), inputs)
    read = untranslated(case.model)
    return read.source if read else "onnxruntime", list(cases.runner(case)([*inputs.values()]))
