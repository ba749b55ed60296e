"""Finds what is wrong with a workload before any job runs."""

from __future__ import annotations

from collections.abc import Sequence

from farm.core.errors import BadFile, InputError, suggestion
from farm.core.runs.model_file import ModelFile
from farm.core.runs.workload import (
    Conv2d,
    Library,
    Matmul,
    Network,
    PythonKernel,
    UserFunction,
    Workload,
)
from farm.workloads import library, networks, onnx_inputs, operators, tensors, user_code
from farm.workloads.data import reading


def check_workload(workload: Workload) -> None:
    try:
        _check(workload)
        if isinstance(workload.definition, Library):
            check_in_place(workload.in_place, len(workload.definition.args))
    except InputError as error:
        where = f"{workload.origin}: " if workload.origin else ""
        raise type(error)(f'{where}workload "{workload.name}": {error}') from None


def check_in_place(in_place: Sequence[int], count: int) -> None:
    if beyond := [index for index in in_place if index >= count]:
        raise InputError(f"in_place names argument {beyond[0]}, but there are {count}, counted from 0")


def _check(workload: Workload) -> None:
    definition = workload.definition
    for key in ("preprocess", "metric"):
        if getattr(workload, key) and not workload.samples:
            raise InputError(f"`{key}` is for `samples`, and it has none")
        if isinstance(function := getattr(workload, key), UserFunction):
            user_code.check(function)
    match definition:
        case Matmul() | Conv2d():
            operators.check(definition)
        case Network():
            networks.check(definition)
            if _is_plain(workload):
                item, sample = next(iter(reading.Reader(workload, reading.declared_by(definition, None))))
                reading.require_shapes(item, sample, {networks.INPUT: networks.image(definition).shape})
        case ModelFile():
            _check_model(workload, definition)
        case PythonKernel():
            user_code.check(definition.python)
        case Library():
            library.architecture(definition.library)
            for arg in definition.args:
                if arg.dtype not in tensors.DTYPES:
                    raise InputError(f'unknown dtype "{arg.dtype}"; {suggestion(arg.dtype, tensors.DTYPES)}')
    if isinstance(definition, PythonKernel | Library) and definition.reference is not None:
        user_code.check(definition.reference)


def _check_model(workload: Workload, definition: ModelFile) -> None:
    given = onnx_inputs.given_arrays(definition.inputs)
    try:
        if read := definition.check():
            given |= read.numbered
            for value in read.model.graph.input:
                onnx_inputs.dtype_of(definition.file.name, value)
    except InputError as error:
        raise BadFile(str(error)) from None
    if read and _is_plain(workload):
        _, sample = next(iter(reading.Reader(workload, reading.declared_by(definition, read.model.graph))))
        with_inputs = definition.changed(
            definition.file, definition.shapes, definition.inputs or workload.samples
        )
        onnx_inputs.resolve(read.model.graph, with_inputs, given or sample)
    elif read and not workload.samples:
        onnx_inputs.resolve(read.model.graph, definition, given)


def _is_plain(workload: Workload) -> bool:
    """Say whether its samples are one file that can be read without the user's Python."""
    return bool(workload.samples and workload.samples.is_file() and not workload.preprocess)
