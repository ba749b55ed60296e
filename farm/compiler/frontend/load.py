"""Picks the front end for a workload."""

from __future__ import annotations

import tempfile
from pathlib import Path

from farm.compiler.frontend import evaluation, onnx_model, operator, unscheduled
from farm.compiler.program import Program
from farm.core.stages import Stages
from farm.core.workload import Conv2d, Library, Matmul, Network, PythonKernel, Workload
from farm.workloads import references, snapshots


def load(
    workload: Workload, stages: Stages, with_reference: bool = True, room: Path | None = None
) -> Program:
    """`room` is where large temporary files go."""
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
    with tempfile.TemporaryDirectory(prefix="farm-onnx-", dir=room) as scratch:
        if isinstance(definition, Network):
            case = references.network_case(definition, stages, with_reference, Path(scratch))
            return onnx_model.load(case, stages, definition.dtype == "float16")
        with snapshots.model_as_it_was(workload, definition, Path(scratch)) as model:
            return onnx_model.load(references.onnx_case(model, stages, with_reference, Path(scratch)), stages)
