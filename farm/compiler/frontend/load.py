"""Picks the front end for a workload."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from farm.compiler.frontend import evaluation, onnx_model, operator, tflite_model, unscheduled
from farm.compiler.program import Program
from farm.core.runs.artifact import SAME_NUMBERS
from farm.core.runs.stages import Stages
from farm.core.runs.workload import Compute, Conv2d, Library, Matmul, Network, PythonKernel, Workload
from farm.workloads import inner_outputs, models, output_sizes, references, snapshots, tensors
from farm.workloads.case import Case
from farm.workloads.formats import Untranslated, untranslated


def load(
    workload: Workload,
    stages: Stages,
    with_reference: bool = True,
    room: Path | None = None,
    inner_from: int | None = None,
    compute: Compute = Compute.FLOAT32,
) -> Program:
    """Import a workload. Large temporary files go in `room`, and `inner_from` is as in `BuildRequest`."""
    snapshots.raise_failure(workload)
    match definition := workload.definition:
        case Matmul() | Conv2d():
            return operator.load(
                definition, references.operator_case(definition, stages, with_reference), stages
            )
        case PythonKernel() | Library():
            program = evaluation.program_of(workload, stages)
            if not with_reference or program.mod is None or program.case.reference:
                return program
            with stages("reference"):
                return unscheduled.with_reference(program)
    with models.model_case(workload, stages, with_reference, room, compute) as case:
        if case.model and (read := untranslated(case.model)):
            return tflite_model.load(_with_assumptions(case, read, stages), stages)
        if inner_from is not None:
            case = inner_outputs.exposed(case, inner_from)
        program = onnx_model.load(
            case, stages, isinstance(definition, Network) and definition.dtype == "float16"
        )
        return replace(program, compute=compute)


def _with_assumptions(case: Case, read: Untranslated, stages: Stages) -> Case:
    """TVM's TFLite front end takes some sizes from the file on trust, and seeds each random call alike."""
    if case.expected is None:
        return case
    with stages("reference"):
        sizes = list(map(tensors.describe, case.expected))
        found = output_sizes.warnings(case, sizes, stages.seconds["reference"])
    found += tuple(f"{title} {SAME_NUMBERS}" for title in read.random_nodes)
    return replace(case, warnings=case.warnings + found)
