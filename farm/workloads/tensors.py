"""Seeded input tensors, and the refusal to make any that this machine cannot hold."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from farm.core.errors import OutOfMemory
from farm.core.runs.workload import Tensor

Array = NDArray[Any]

DTYPES = (
    *("float16", "float32", "float64", "bool"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
)
# A tensor exists as itself, in the reference's wider type, and packed or on its way to disk.
_COPIES = 4


def describe(array: Array) -> Tensor:
    return Tensor(array.shape, array.dtype.name)


def require_memory(tensors: Iterable[Tensor], copies: float = _COPIES) -> None:
    size = sum(tensor.size_bytes for tensor in tensors)
    available = psutil.virtual_memory().available
    if size * copies > available:
        raise OutOfMemory(
            f"the tensors take {_gib(size)}, and preparing them {_gib(size * copies)}, but the machine "
            f"that compiles has {_gib(available)} available; use smaller shapes"
        )


def random_arrays(tensors: Sequence[Tensor]) -> list[Array]:
    """Floats in [-1, 1) and small integers, the same on every call."""
    require_memory(tensors)
    generator = np.random.default_rng(0)
    return [random_array(tensor, generator) for tensor in tensors]


def random_array(tensor: Tensor, generator: np.random.Generator, integers: range = range(8)) -> Array:
    kind = np.dtype(tensor.dtype).kind
    if kind == "f":
        values = generator.random(tensor.shape, dtype=np.float32)
        values *= 2
        values -= 1
        return values.astype(tensor.dtype, copy=False)
    if kind == "b":
        integers = range(2)
    widest = np.uint64 if integers.stop > 2**63 else np.int64
    return np.asarray(generator.integers(integers.start, integers.stop, tensor.shape, widest), tensor.dtype)


def stretched(array: Array, shape: tuple[int, ...]) -> Array:
    """Return it with another shape, by repeating or dropping values evenly along each axis."""
    for axis, (had, size) in enumerate(zip(array.shape, shape, strict=True)):
        array = array.take(np.linspace(0, had - 1, size).round().astype(int), axis)
    return array


def has_nan(arrays: Iterable[Array] | None) -> bool:
    return any(array.dtype.kind == "f" and np.isnan(array).any() for array in arrays or ())


def without_sign(array: Array) -> Array:
    """For a workload that takes the root or the logarithm of an input."""
    return np.asarray(np.abs(array))


def _gib(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB"


def is_comparable(value: object) -> bool:
    """Return whether a model's inner value is a tensor that can be verified."""
    is_plain = isinstance(value, np.ndarray) and value.dtype.name in DTYPES and value.size > 0
    return is_plain and not has_nan([np.asarray(value)])
