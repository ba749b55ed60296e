"""The shapes and values of an ONNX model's inputs."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx

from farm.core.errors import InputError, suggestion
from farm.core.runs.model_file import ModelFile
from farm.core.runs.workload import Tensor
from farm.workloads import deciders, input_sizes, integer_inputs, randomness, tensors
from farm.workloads.tensors import Array


def given_arrays(file: Path | None) -> dict[str, Array]:
    if file is None:
        return {}
    try:
        with np.lib.npyio.NpzFile(file.open("rb"), own_fid=True) as archive:
            return {name: np.asarray(archive[name]) for name in archive.files}
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise InputError(f"{file} is not an .npz file of numbers; write it with numpy.savez") from None


def resolve(graph: onnx.GraphProto, definition: ModelFile, given: Mapping[str, Array]) -> dict[str, Tensor]:
    """Return every input in the model's order. In a range it has its given size, or the one between."""
    model = definition.file.name
    dtypes = {value.name: dtype_of(model, value) for value in graph.input}
    for name, array in given.items():
        if name not in dtypes:
            hint = suggestion(name, dtypes)
            raise InputError(f'{definition.inputs}: {model} has no input "{name}"; {hint}')
        if not np.can_cast(array.dtype, dtypes[name], "same_kind"):
            raise InputError(
                f'{definition.inputs}: "{name}" is {array.dtype}, but {model} takes {dtypes[name]}'
            )
    sizes = input_sizes.resolve(graph, definition, {name: array.shape for name, array in given.items()})
    return {
        name: Tensor(input_sizes.shape_of(sizes.dimensions[name], sizes.own), dtypes[name]) for name in dtypes
    }


def fix_shapes(
    graph: onnx.GraphProto, definition: ModelFile, given: Mapping[str, Array]
) -> Mapping[str, tuple[int, int]]:
    """Leave only the dimensions open that have or follow a range, and return those ranges."""
    sizes = input_sizes.resolve(graph, definition, {name: array.shape for name, array in given.items()})
    for value in graph.input:
        kind = value.type.tensor_type.elem_type
        value.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, sizes.dimensions[value.name]))
    # Exporters leave the shapes of their example input here, even where the inputs are symbolic.
    del graph.value_info[:]
    for value in graph.output:
        if value.type.HasField("tensor_type"):
            for dimension in value.type.tensor_type.shape.dim:
                dimension.Clear()
    return sizes.ranges


def fixed_dimensions(value: onnx.ValueInfoProto) -> tuple[int | str, ...]:
    """Return an input's dimensions as `fix_shapes` left them."""
    return tuple(each.dim_param or each.dim_value for each in value.type.tensor_type.shape.dim)


def arrays(
    graph: onnx.GraphProto, inputs: Mapping[str, Tensor], given: Mapping[str, Array], seed: int = 0
) -> dict[str, Array]:
    tensors.require_memory(inputs.values())
    generator, sizing = np.random.default_rng(seed), deciders.sizing_inputs(graph)
    result = {}
    for name, tensor in inputs.items():
        if name in given:
            result[name] = given[name].astype(tensor.dtype)
        elif is_mask(name, tensor.dtype):
            result[name] = np.ones(tensor.shape, tensor.dtype)
        elif (length := whole_length(name, inputs)) is not None:
            result[name] = np.full(tensor.shape, length, tensor.dtype)
        elif np.dtype(tensor.dtype).kind in "iu":
            result[name] = _integers(tensor, generator, integer_inputs.values_for(graph, name, tensor))
        else:
            result[name] = array = tensors.random_array(tensor, generator)
            if name in sizing and array.dtype.kind == "f" and array.size <= randomness.MOST_SETTINGS:
                result[name] = np.asarray((array + 3) / 4, tensor.dtype)  # Such a scale cannot be negative.
    return result


def whole_length(name: str, inputs: Mapping[str, Tensor]) -> int | None:
    """If an input holds the lengths of another's rows, as `input_lengths` does, return a whole row's."""
    shape, is_integer = inputs[name].shape, np.dtype(inputs[name].dtype).kind in "iu"
    if not (re.search("len(gth)?s?$", name.lower()) and is_integer and len(shape) == 1):
        return None
    return next((each.shape[1] for each in inputs.values() if each.shape[:-1] == shape), None)


def is_mask(name: str, dtype: str) -> bool:
    """Whether an input that is not given is all ones, as it is for a whole sentence, instead of seeded."""
    return "mask" in name.lower() and np.dtype(dtype).kind != "f"


def dtype_of(model: str, value: onnx.ValueInfoProto) -> str:
    kind = value.type.tensor_type.elem_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(kind).name if kind else None
    if dtype is None or dtype not in tensors.DTYPES:
        what = onnx.TensorProto.DataType.Name(kind).lower() if kind else "no tensor"
        raise InputError(
            f'input "{value.name}" of {model} is {what}; only tensors of plain numbers can be fed'
        )
    return dtype


def _integers(tensor: Tensor, generator: np.random.Generator, values: range) -> Array:
    """Chance would hardly ever give data its ends and zero, at which mistakes are likeliest."""
    array = tensors.random_array(tensor, generator, values)
    if values.start < 0 or values.stop > np.iinfo(tensor.dtype).max:
        special = np.array([values.start, values.stop - 1, 0], tensor.dtype)[: array.size // 2]
        array.flat[generator.choice(array.size, len(special), replace=False)] = special
    return array
