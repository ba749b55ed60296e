"""Describes a model's inputs and outputs by their own names, for the applications that call its export."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx

from farm.core.runs.artifact import Port, Signature
from farm.workloads import deciders, input_sizes, onnx_file, onnx_inputs
from farm.workloads.case import Case
from farm.workloads.precision import cases
from farm.workloads.tensors import Array

VARIES = "varies"


def of(case: Case) -> Signature:
    """An output's shape is what the reference gave on all the inputs that it was called on."""
    assert case.model is not None
    graph = cases.graph_of(case.model)
    inputs = tuple(
        Port(value.name, arg.dtype, onnx_inputs.fixed_dimensions(value) if case.ranges else arg.shape)
        for value, arg in zip(graph.input, case.args, strict=True)
    )
    calls = [
        ([*case.inputs.values()], case.expected),
        *((each.inputs, each.expected) for each in case.further),
    ]
    seen = [(_open_sizes(inputs, given), outputs) for given, outputs in calls if outputs]
    is_decided, outputs = bool(deciders.decisions(graph)), []
    inferred = _inferred(case.model) if is_decided else {}
    for number, value in enumerate(graph.output):
        arrays = [found[number] for _, found in seen]
        kind = value.type.tensor_type.elem_type or onnx.TensorProto.FLOAT
        dtype = arrays[0].dtype if arrays else onnx.helper.tensor_dtype_to_np_dtype(kind)
        shape = _shape(arrays, [sizes for sizes, _ in seen])
        if is_decided:  # Other values may give other sizes than those that were seen.
            known = dict(enumerate(inferred.get(value.name, ())))
            shape = tuple(size if known.get(axis) == size else VARIES for axis, size in enumerate(shape))
        outputs.append(Port(value.name, dtype.name, shape))
    return Signature(inputs, tuple(outputs), case.ranges, onnx_file.draws_numbers(graph))


def _inferred(model: Path) -> dict[str, list[int | str | None]]:
    whole = onnx.shape_inference.infer_shapes(onnx.load(model, load_external_data=False), data_prop=True)
    return {value.name: input_sizes.declared_in(value) or [] for value in whole.graph.output}


def _open_sizes(ports: Sequence[Port], arrays: Sequence[Array]) -> dict[str, int]:
    pairs = (
        pair
        for port, array in zip(ports, arrays, strict=True)
        for pair in zip(port.shape, array.shape, strict=True)
    )
    return {size: had for size, had in pairs if isinstance(size, str)}


def _shape(arrays: Sequence[Array], sizes: Sequence[Mapping[str, int]]) -> tuple[int | str, ...]:
    if len({array.ndim for array in arrays}) != 1:
        return (VARIES,)

    def described(had: tuple[int, ...]) -> int | str:
        followed = [name for name in sizes[0] if had == tuple(each[name] for each in sizes)]
        return had[0] if len(set(had)) == 1 else followed[0] if len(followed) == 1 else VARIES

    return tuple(map(described, zip(*(array.shape for array in arrays), strict=True)))
