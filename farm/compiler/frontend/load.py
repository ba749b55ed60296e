"""Picks the front end for a workload."""

from __future__ import annotations

import contextlib
import tempfile
from pathlib import Path

from farm.compiler.frontend import evaluation, onnx_model, operator, tflite_model, unscheduled
from farm.compiler.program import Program
from farm.core.stages import Stages
from farm.core.workload import (
    Conv2d,
    Library,
    Matmul,
    Network,
    OnnxModel,
    PythonKernel,
    TfliteModel,
    TorchProgram,
    Workload,
)
from farm.workloads import inner_outputs, references, snapshots


def load(
    workload: Workload,
    stages: Stages,
    with_reference: bool = True,
    room: Path | None = None,
    inner_from: int | None = None,
) -> Program:
    """`room` is where large temporary files go, and `inner_from` is as in `BuildRequest`."""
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
    with tempfile.TemporaryDirectory(prefix="farm-model-", dir=room) as name, contextlib.ExitStack() as held:
        scratch = Path(name)
        if not isinstance(definition, Network):
            definition = held.enter_context(snapshots.model_as_it_was(workload, definition, scratch))
        match definition:
            case TfliteModel():
                case = references.tflite_case(definition, stages, with_reference)
                return tflite_model.load(definition.tflite, case, stages)
            case Network():
                case = references.network_case(definition, stages, with_reference, scratch)
            case OnnxModel():
                case = references.onnx_case(definition, stages, with_reference, scratch)
            case TorchProgram():
                case = references.torch_case(definition, stages, with_reference, scratch)
        if inner_from is not None:
            case = inner_outputs.exposed(case, inner_from)
        return onnx_model.load(
            case, stages, isinstance(definition, Network) and definition.dtype == "float16"
        )
