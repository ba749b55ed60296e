"""Finds what is wrong with a workload before any job runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from farm.core.errors import InputError, suggestion
from farm.core.runs.model_file import ModelFile
from farm.core.runs.workload import (
    Conv2d,
    Definition,
    Library,
    Matmul,
    Network,
    PythonKernel,
    Tensor,
    Workload,
)
from farm.workloads import library, networks, onnx_inputs, operators, tensors, user_code
from farm.workloads.precision import samples


def check_workload(workload: Workload) -> None:
    try:
        file = workload.samples
        _check(workload.definition, file, samples.read(file, file)[0] if file else {})
        if isinstance(workload.definition, Library):
            check_in_place(workload.in_place, len(workload.definition.args))
    except InputError as error:
        where = f"{workload.origin}: " if workload.origin else ""
        raise InputError(f'{where}workload "{workload.name}": {error}') from None


def check_in_place(in_place: Sequence[int], count: int) -> None:
    if beyond := [index for index in in_place if index >= count]:
        raise InputError(f"in_place names argument {beyond[0]}, but there are {count}, counted from 0")


def _check(definition: Definition, file: Path | None, sample: samples.Sample) -> None:
    """Check a definition. `sample` is the first in the workload's `file` of them."""
    inputs: Mapping[str, Tensor | tensors.Array] = {}
    match definition:
        case Matmul() | Conv2d():
            operators.check(definition)
        case Network():
            networks.check(definition)
            inputs = {networks.INPUT: networks.image(definition)}
        case ModelFile():
            read, given = definition.check(), onnx_inputs.given_arrays(definition.inputs) or sample
            if read:
                with_inputs = type(definition)(definition.file, definition.shapes, definition.inputs or file)
                inputs = onnx_inputs.resolve(read.model.graph, with_inputs, given)
        case PythonKernel():
            user_code.check(definition.python)
        case Library():
            library.architecture(definition.library)
            for arg in definition.args:
                if arg.dtype not in tensors.DTYPES:
                    raise InputError(f'unknown dtype "{arg.dtype}"; {suggestion(arg.dtype, tensors.DTYPES)}')
    if file and inputs:
        samples.check(sample, {name: tensor.shape for name, tensor in inputs.items()}, file)
    if isinstance(definition, PythonKernel | Library) and definition.reference is not None:
        user_code.check(definition.reference)
