"""Seeded inputs and their reference, which an export ships so that it holds none of the user's data."""

from __future__ import annotations

from dataclasses import replace

import onnx

from farm.core.errors import BuildFailed
from farm.core.runs.artifact import StandIn
from farm.core.runs.workload import Compute
from farm.workloads import (
    float64,
    isolation,
    onnx_file,
    onnx_inputs,
    onnx_runtime,
    randomness,
    references,
    tensors,
)
from farm.workloads.case import Case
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


def source(case: Case) -> str:
    """Return what computes the reference on inputs other than the case's own."""
    assert case.model is not None
    if case.reference and (
        case.original or case.reference.source in (references.BY_DEFINITION, float64.SOURCE)
    ):
        return case.reference.source
    return "onnxruntime"


def runner(case: Case) -> randomness.Run:
    """Return what gives the outputs of that source."""
    assert case.model is not None
    if source(case) == float64.SOURCE:
        return float64.runner(case.model, case.expected or ())
    if source(case) != references.BY_DEFINITION:
        return cases.runner(case)
    model, names = onnx.load(case.model), cases.input_names(case)
    return lambda inputs: onnx_runtime.outputs_by_definition(model, dict(zip(names, inputs, strict=True)))


def _on_seeded_inputs(case: Case, compute: Compute) -> Case:
    assert case.model is not None and case.reference is not None
    run, inputs = runner(case), [*seeded_inputs(case).values()]
    if tensors.has_nan(expected := run(inputs)):
        expected = run(inputs := list(map(tensors.without_sign, inputs)))
    if tensors.has_nan(expected):
        raise BuildFailed("it gives NaN")
    if onnx_file.draws_numbers(cases.graph_of(case.model)) and randomness.varying_outputs(run, inputs):
        if (quiet := randomness.without_noise(run, inputs)) is None:
            raise BuildFailed("its outputs are random")
        inputs, expected = quiet, run(quiet)
    reference = replace(case.reference, source=source(case), noise=())
    return cases.with_noise(case.on_other(inputs).expecting(expected, reference), compute)
