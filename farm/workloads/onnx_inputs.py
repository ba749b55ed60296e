"""The shapes and values of an ONNX model's inputs."""

from __future__ import annotations

import zipfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx

from farm.core.errors import InputError, suggestion
from farm.core.runs.model_file import ModelFile
from farm.core.runs.workload import Tensor
from farm.workloads import tensors
from farm.workloads.tensors import Array

_KEEP_VALUES = {
    "Cast",
    "Expand",
    "Flatten",
    "Identity",
    "Reshape",
    "Slice",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
}

Dimension = int | str | None
"""A size, a symbol, or neither."""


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
    """Every input with a fixed shape, in the model's order."""
    model = definition.file.name
    dtypes = {value.name: _dtype(model, value) for value in graph.input}
    declared = {value.name: _dimensions(value) for value in graph.input}
    sizes, whole = _split_shapes(definition, declared)
    for name, array in given.items():
        if name not in declared:
            raise InputError(
                f'{definition.inputs}: {model} has no input "{name}"; {suggestion(name, declared)}'
            )
        if not np.can_cast(array.dtype, dtypes[name], "same_kind"):
            raise InputError(
                f'{definition.inputs}: "{name}" is {array.dtype}, but {model} takes {dtypes[name]}'
            )
        if whole.setdefault(name, array.shape) != array.shape:
            raise InputError(
                f'{definition.inputs}: "{name}" is {list(array.shape)}, but shapes says {list(whole[name])}'
            )
    for name, shape in whole.items():
        _bind(f'input "{name}" of {model}', declared[name], shape, sizes)

    missing: dict[str, str] = {}
    for name, dimensions in declared.items():
        if name in whole:
            continue
        known = [sizes.get(size, size) if isinstance(size, str) else size for size in dimensions or ()]
        if known and _is_batch(known[0], declared):
            known[0] = 1
        if dimensions is None or None in known:
            missing[name] = (
                "[" + ", ".join(str(s) if isinstance(s, int) else "N" for s in known or "??") + "]"
            )
        else:
            missing |= {size: "N" for size in known if isinstance(size, str)}
        whole[name] = tuple(size for size in known if isinstance(size, int))
    if missing:
        example = ", ".join(f"{name}: {form}" for name, form in missing.items())
        raise InputError(
            f"{model} leaves the size of {', '.join(missing)} open; give shapes: {{{example}}} in a suite, "
            f"or pass --shape {next(iter(missing))}=N"
        )
    return {name: Tensor(whole[name], dtypes[name]) for name in declared}


def fix_shapes(graph: onnx.GraphProto, inputs: Mapping[str, Tensor]) -> None:
    for value in graph.input:
        kind = value.type.tensor_type.elem_type
        value.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, inputs[value.name].shape))
    # Exporters leave the shapes of their example input here, even where the inputs are symbolic.
    del graph.value_info[:]
    for value in graph.output:
        if value.type.HasField("tensor_type"):
            for dimension in value.type.tensor_type.shape.dim:
                dimension.Clear()


def arrays(
    graph: onnx.GraphProto, inputs: Mapping[str, Tensor], given: Mapping[str, Array]
) -> dict[str, Array]:
    tensors.require_memory(inputs.values())
    generator = np.random.default_rng(0)
    result = {}
    for name, tensor in inputs.items():
        kind = np.dtype(tensor.dtype).kind
        if name in given:
            result[name] = given[name].astype(tensor.dtype)
        elif is_mask(name, tensor.dtype):
            result[name] = np.ones(tensor.shape, tensor.dtype)
        else:
            values = _safe_integers(graph, name, tensor.dtype) if kind in "iu" else range(2)
            result[name] = tensors.random_array(tensor, generator, values)
    return result


def is_mask(name: str, dtype: str) -> bool:
    """Whether an input that is not given is all ones, as it is for a whole sentence, instead of seeded."""
    return "mask" in name.lower() and np.dtype(dtype).kind != "f"


def _dtype(model: str, value: onnx.ValueInfoProto) -> str:
    kind = value.type.tensor_type.elem_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(kind).name if kind else None
    if dtype is None or dtype not in tensors.DTYPES:
        what = onnx.TensorProto.DataType.Name(kind).lower() if kind else "no tensor"
        raise InputError(
            f'input "{value.name}" of {model} is {what}; only tensors of plain numbers can be fed'
        )
    return dtype


def _dimensions(value: onnx.ValueInfoProto) -> list[Dimension] | None:
    if not value.type.tensor_type.HasField("shape"):
        return None
    return [
        dimension.dim_value if dimension.dim_value > 0 else dimension.dim_param.strip("?") or None
        for dimension in value.type.tensor_type.shape.dim
    ]


def _split_shapes(
    definition: ModelFile, declared: Mapping[str, list[Dimension] | None]
) -> tuple[dict[str, int], dict[str, tuple[int, ...]]]:
    symbols = sorted({size for shape in declared.values() for size in shape or () if isinstance(size, str)})
    sizes, whole = {}, {}
    for name, value in definition.shapes.items():
        if isinstance(value, int) and name in symbols:
            sizes[name] = value
        elif not isinstance(value, int) and name in declared:
            whole[name] = tuple(value)
        elif name in symbols or name in declared:
            wanted = "a dimension: give one number" if name in symbols else "an input: give a list of sizes"
            raise InputError(f'shapes: "{name}" is {wanted}')
        else:
            hint = suggestion(name, [*symbols, *declared])
            raise InputError(f'shapes: {definition.file.name} has no dimension or input "{name}"; {hint}')
    return sizes, whole


def _bind(what: str, declared: list[Dimension] | None, shape: tuple[int, ...], sizes: dict[str, int]) -> None:
    """Learn the symbols' sizes from a whole shape."""
    if declared is None:
        return
    wanted = [
        sizes.setdefault(dimension, size) if isinstance(dimension, str) else dimension or size
        for dimension, size in zip(declared, shape, strict=False)
    ]
    if len(declared) != len(shape) or tuple(wanted) != shape:
        shown = [
            f"{size}={sizes[size]}" if isinstance(size, str) and size in sizes else size for size in declared
        ]
        raise InputError(
            f"{what} has the shape [{', '.join(str(s or '?') for s in shown)}], not {list(shape)}"
        )


def _is_batch(size: Dimension, declared: Mapping[str, list[Dimension] | None]) -> bool:
    """Whether an input's first dimension is open, and is no other input's length or width."""
    if not isinstance(size, str):
        return size is None
    elsewhere = any(size in shape[1:] for shape in declared.values() if shape)
    return not elsewhere and not any(word in size.lower() for word in ("seq", "len", "time"))


def _safe_integers(graph: onnx.GraphProto, name: str, dtype: str) -> range:
    """Values that stay inside every table that the input indexes, and never divide by zero."""
    tables = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    users = defaultdict(list)
    for node in graph.node:
        if node.op_type == "Constant":
            tables[node.output[0]] = tuple(node.attribute[0].t.dims)
        for place, source in enumerate(node.input):
            users[source].append((node, place))
    largest = int(np.iinfo(dtype).max)
    lowest, limits, same = 0, [], [name]
    for value in same:
        for node, place in users[value]:
            if node.op_type in _KEEP_VALUES and place == 0:
                same.append(node.output[0])
            elif node.op_type in ("Gather", "GatherElements") and place == 1:
                axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 0)
                limits.append(tables[node.input[0]][axis] if tables.get(node.input[0]) else 1)
            elif node.op_type in ("Div", "Mod") and place == 1:
                lowest = 1
    # Bytes are pixels or quantised values. Wider integers may be indices that were not traced.
    limit = min(limits, default=256 if np.dtype(dtype).itemsize == 1 else 2)
    return range(lowest, max(lowest + 1, min(limit, largest + 1)))
