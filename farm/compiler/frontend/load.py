"""Picks the front end for a workload."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from farm.compiler.frontend import evaluation, onnx_model, operator, unscheduled
from farm.compiler.program import Program
from farm.core.runs.stages import Stages
from farm.core.runs.workload import Compute, Conv2d, Library, Matmul, Network, PythonKernel, Workload
from farm.workloads import models, references, snapshots


def load(
    workload: Workload,
    stages: Stages,
    with_reference: bool = True,
    room: Path | None = None,
    inner_from: int | None = None,
    compute: Compute = Compute.FLOAT32,
    in_float64: bool = False,
) -> Program:
    """Import a workload. Large temporary files go in `room`, and the rest is as in `BuildRequest`."""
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
    with models.model_case(workload, stages, with_reference, room, compute, inner_from, in_float64) as case:
        case.require_graph()
        program = onnx_model.load(
            case, stages, isinstance(definition, Network) and definition.dtype == "float16"
        )
        return replace(program, compute=compute)
