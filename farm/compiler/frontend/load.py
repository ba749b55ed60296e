"""Picks the front end for a workload."""

from __future__ import annotations

import tempfile
from pathlib import Path

from farm.compiler.frontend import onnx_model, operator, python
from farm.compiler.program import Program
from farm.core.stages import Stages
from farm.core.workload import Conv2d, Definition, Library, Matmul, Network, PythonKernel
from farm.workloads import references


def load(
    definition: Definition, stages: Stages, with_reference: bool = True, room: Path | None = None
) -> Program:
    """`room` is where large temporary files go."""
    match definition:
        case Matmul() | Conv2d():
            return operator.load(
                definition, references.operator_case(definition, stages, with_reference), stages
            )
        case PythonKernel():
            return python.load(definition, stages, with_reference)
        case Library():
            return Program(None, references.library_case(definition, stages), "function", definition.function)
    with tempfile.TemporaryDirectory(prefix="farm-onnx-", dir=room) as scratch:
        if isinstance(definition, Network):
            case = references.network_case(definition, stages, with_reference, Path(scratch))
            return onnx_model.load(case, stages, definition.dtype == "float16")
        return onnx_model.load(
            references.onnx_case(definition, stages, with_reference, Path(scratch)), stages
        )
