"""Finds what is wrong with a workload before any job runs."""

from __future__ import annotations

from collections.abc import Sequence

from farm.core.errors import InputError, suggestion
from farm.core.workload import (
    Conv2d,
    Definition,
    Library,
    Matmul,
    Network,
    OnnxModel,
    PythonKernel,
    TfliteModel,
    TorchProgram,
    Workload,
)
from farm.workloads import (
    library,
    networks,
    onnx_file,
    onnx_inputs,
    operators,
    tensors,
    user_code,
)
from farm.workloads.formats import tflite_file, torch_file


def check_workload(workload: Workload) -> None:
    try:
        _check(workload.definition)
        if isinstance(workload.definition, Library):
            check_in_place(workload.in_place, len(workload.definition.args))
    except InputError as error:
        where = f"{workload.origin}: " if workload.origin else ""
        raise InputError(f'{where}workload "{workload.name}": {error}') from None


def check_in_place(in_place: Sequence[int], count: int) -> None:
    if beyond := [index for index in in_place if index >= count]:
        raise InputError(f"in_place names argument {beyond[0]}, but there are {count}, counted from 0")


def _check(definition: Definition) -> None:
    match definition:
        case Matmul() | Conv2d():
            operators.check(definition)
        case Network():
            networks.check(definition)
        case OnnxModel():
            graph = onnx_file.read(definition.onnx).graph
            onnx_inputs.resolve(graph, definition, onnx_inputs.given_arrays(definition.inputs))
        case TorchProgram():
            torch_file.check(definition.torch)
            onnx_inputs.given_arrays(definition.inputs)
        case TfliteModel():
            tflite_file.inputs(definition)
        case PythonKernel():
            user_code.check(definition.python)
        case Library():
            library.architecture(definition.library)
            for arg in definition.args:
                if arg.dtype not in tensors.DTYPES:
                    raise InputError(f'unknown dtype "{arg.dtype}"; {suggestion(arg.dtype, tensors.DTYPES)}')
    if isinstance(definition, PythonKernel | Library) and definition.reference is not None:
        user_code.check(definition.reference)
