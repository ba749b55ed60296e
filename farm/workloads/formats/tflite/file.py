"""Parses a TFLite file into the objects of LiteRT's schema, and decodes its operators and constants."""

from __future__ import annotations

import math
import struct
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers
from onnx import TensorProto, helper

from farm.core.errors import InputError, Unsupported
from farm.workloads.tensors import DTYPES, Array

IDENTIFIER = b"TFL3"
_OPERATORS = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}
_TYPES = {number: name.lower() for name, number in vars(schema.TensorType).items() if name.isupper()}
_PACKED_BITS = {"int4": 4, "uint4": 4, "int2": 2}


def parse(path: Path) -> tuple[Any, bytes]:
    """Return the file's `ModelT`, and its bytes."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    try:
        if content[4:8] != IDENTIFIER:
            raise ValueError("it lacks the format's identifier")
        model = schema.ModelT.InitFromPackedBuf(content, 0)
        for buffer in model.buffers:
            if buffer.offset > 1:  # A large file has its weights after the flatbuffer.
                buffer.data = np.frombuffer(content, np.uint8, buffer.size, buffer.offset)
                buffer.offset = buffer.size = 0
        if not model.subgraphs:
            raise ValueError("it holds no graph")
        for graph in model.subgraphs:
            _tidy(model, graph)
    except (ValueError, TypeError, IndexError, struct.error) as error:
        raise InputError(f"{path} is damaged, or no TensorFlow Lite model: {error}") from None
    return model, content


def _tidy(model: Any, graph: Any) -> None:
    """Make each list of tensors a Python list, and check that all it names exists."""
    graph.operators, graph.tensors = graph.operators or [], graph.tensors or []
    for owner in (graph, *graph.operators):
        owner.inputs, owner.outputs = numbers(owner.inputs), numbers(owner.outputs)
        if not all(-1 <= number < len(graph.tensors) for number in owner.inputs + owner.outputs):
            raise ValueError("it names a tensor that it lacks")
    if any(operator.opcodeIndex >= len(model.operatorCodes) for operator in graph.operators):
        raise ValueError("it names an operator that it lacks")
    if any(tensor.buffer >= max(len(model.buffers), 1) for tensor in graph.tensors):
        raise ValueError("it names a buffer that it lacks")


def numbers(vector: Any) -> list[int]:
    return [] if vector is None else [int(number) for number in vector]


def text(value: bytes | None) -> str:
    return (value or b"").decode(errors="replace")


def kind_of(model: Any, operator: Any) -> str:
    """Return the name of a built-in operator, or a custom one's own."""
    code = model.operatorCodes[operator.opcodeIndex]
    number = max(code.builtinCode, code.deprecatedBuiltinCode)
    name = _OPERATORS.get(number, f"number {number}")
    return text(code.customCode) if name == "CUSTOM" else name


def custom_options(operator: Any) -> dict[str, Any]:
    return dict(flexbuffers.Loads(bytes(operator.customOptions)))


def type_name(tensor: Any) -> str:
    return str(_TYPES.get(tensor.type, f"type {tensor.type}"))


def dtype_of(tensor: Any) -> np.dtype[Any]:
    """Return the type that holds the tensor's values, or each part of a complex one's."""
    name = type_name(tensor)
    if name in _PACKED_BITS:
        return np.dtype("uint8" if name.startswith("u") else "int8")
    if name not in (*DTYPES, "bfloat16", "complex64"):
        raise Unsupported(f'tensor "{text(tensor.name)}" is of {name}, and the farm has only plain numbers')
    return np.dtype(name if name in DTYPES else "float32")


def sizes_of(tensor: Any) -> tuple[int | None, ...]:
    """Return the declared shape, with None for a size that is left open."""
    sizes = numbers(tensor.shapeSignature) or numbers(tensor.shape)
    return tuple(None if size < 0 else size for size in sizes)


def constant_of(model: Any, tensor: Any) -> Array | None:
    """Return a constant's values, dense and unpacked."""
    data = model.buffers[tensor.buffer].data if model.buffers else None
    shape, name = numbers(tensor.shape), type_name(tensor)
    if data is None or not len(data):
        return None
    data = np.asarray(data, np.uint8)
    values: Array
    if bits := _PACKED_BITS.get(name):
        highest = data[:, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
        values = (highest.view(dtype_of(tensor)) >> 8 - bits).ravel()
    elif name == "bfloat16":
        values = data.view(helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16)).astype(np.float32)
    else:
        values = data.view(name if name == "complex64" else dtype_of(tensor))
    if tensor.sparsity:
        return _dense(values, shape, tensor.sparsity)
    return values[: math.prod(shape)].reshape(shape)


def _dense(values: Array, shape: list[int], sparsity: Any) -> Array:
    """Each level of the traversal is dense, or lists for each place above it the indices that it holds."""
    places = np.zeros(1, np.int64)
    indices: list[Array] = []
    for level in sparsity.dimMetadata:
        if level.format == schema.DimensionType.DENSE:
            counts, own = np.full(len(places), level.denseSize), np.tile(range(level.denseSize), len(places))
        else:
            counts, own = (
                np.diff(numbers(level.arraySegments.values)),
                np.array(numbers(level.arrayIndices.values)),
            )
        indices = [*(np.repeat(each, counts) for each in indices), np.asarray(own, np.int64)]
        places = indices[-1]
    order = numbers(sparsity.traversalOrder)
    by_axis = dict(zip(order, indices, strict=True))
    for block, axis in enumerate(numbers(sparsity.blockMap), len(shape)):
        size = sparsity.dimMetadata[order.index(block)].denseSize
        by_axis[axis] = by_axis[axis] * size + by_axis[block]
    dense = np.zeros(shape, values.dtype)
    dense[tuple(by_axis[axis] for axis in range(len(shape)))] = values[: len(places)]
    return dense
