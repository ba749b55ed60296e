"""What a rule in `operators/` is given: one operator of the file, with its tensors and their scales."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from farm.core.errors import Unsupported
from farm.workloads.formats.tflite.graph import Graph, Size, Value
from farm.workloads.tensors import Array

_ACTIVATION = schema.ActivationFunctionType
_LIMITS = {_ACTIVATION.RELU_N1_TO_1: (-1, 1), _ACTIVATION.RELU6: (0, 6)}


@dataclass(frozen=True, eq=False)
class Scales:
    """An integer stands for (integer - zero) * scale."""

    scale: Array
    zero: Array
    axis: int = 0
    """Vectors of scales and zeros lie along this axis."""

    def operands(self, dtype: np.dtype[Any]) -> tuple[Array, Array]:
        return self.scale, self.zero.astype(dtype)

    def same_as(self, other: Scales | None) -> bool:
        return bool(other and np.array_equal(self.scale, other.scale) and (self.zero == other.zero).all())

    def rounded(self, real: Value, dtype: np.dtype[Any]) -> Value:
        if dtype.itemsize > 2:
            return (real / self.scale).op("Round").cast(dtype) + self.zero.astype(dtype)
        return real.op("QuantizeLinear", *self.operands(dtype), **self.along)

    @property
    def along(self) -> dict[str, int]:
        return {"axis": self.axis} if self.scale.ndim else {}


@dataclass(frozen=True)
class Stored:
    """A tensor as the file holds it."""

    value: Value
    scales: Scales | None = None
    imaginary: Value | None = None
    """For a complex tensor, whose real part is `value`."""
    was_quantized: bool = False
    """Whether it is weights with scales for blocks, which `value` holds as floats."""

    def real(self) -> Value:
        """Return the numbers that it stands for. Floats of 16 bits are computed on in 32."""
        value, scales = self.value, self.scales
        if self.imaginary:
            raise Unsupported("it computes on complex numbers")
        if scales is None:
            return value.cast("float32") if value.dtype == np.float16 else value
        if value.dtype.itemsize > 4:
            return value.cast("float32") * scales.scale
        return value.op("DequantizeLinear", *scales.operands(value.dtype), **scales.along)

    def folded(self) -> Value:
        """Return `real`, as a constant if it is one."""
        known, scales = self.value.known, self.scales
        if known is None or scales is None:
            return self.real()
        shape = [-1] + [1] * (known.ndim - 1 - scales.axis) if scales.scale.ndim else []
        steps = known - scales.zero.reshape(shape)
        return self.value.like(np.asarray(steps * scales.scale.reshape(shape), np.float32))

    def permute(self, *axes: int) -> Stored:
        scales = self.scales
        if scales and scales.scale.ndim:
            scales = replace(scales, axis=axes.index(scales.axis))
        return replace(self, value=self.value.permute(*axes), scales=scales)

    def moved(self, move: Callable[[Value], Value]) -> Stored:
        return replace(self, value=move(self.value))


@dataclass(frozen=True)
class Output:
    dtype: np.dtype[Any]
    scales: Scales | None
    tensor: Any
    """The file's `TensorT`."""
    is_result: bool
    """Whether its values are among its graph's outputs."""

    def store(self, value: Value) -> Value:
        """Return a value in this tensor's type. One that has that type already is taken as it is."""
        if self.scales and value.dtype.kind == "f":
            return self.scales.rounded(value, self.dtype)
        return value.cast(self.dtype)


@dataclass(frozen=True)
class Layer:
    graph: Graph
    kind: str
    operator: Any
    """The file's `OperatorT`."""
    inputs: Sequence[Stored | None]
    sources: Sequence[Any]
    """The file's `TensorT` of each input."""
    outputs: Sequence[Output]
    call: Callable[[int, Sequence[Stored]], list[Stored]]
    """Translates another graph of the file, on these inputs."""
    model: Any
    """The file's `ModelT`."""

    def option(self, name: str, default: Any = 0) -> Any:
        return getattr(self.operator.builtinOptions or self.operator.builtinOptions2, name, default)

    def optional(self, place: int) -> Stored | None:
        return self.inputs[place] if place < len(self.inputs) else None

    def stored(self, place: int = 0) -> Stored:
        if (found := self.optional(place)) is None:
            raise Unsupported(f"it lacks input {place}")
        return found

    def raw(self, place: int = 0) -> Value:
        return self.stored(place).value

    def real(self, place: int = 0) -> Value:
        return self.stored(place).real()

    def as_output(self, place: int) -> Value:
        """Return an input in the scales of the output, into which it is to be moved."""
        given, output = self.stored(place), self.outputs[0]
        if given.scales is None or output.scales is None or given.scales.same_as(output.scales):
            return given.value
        return output.store(given.real())

    def numbers(self, place: int) -> list[int]:
        if (known := self.raw(place).known) is None:
            raise Unsupported(f"its input {place} must be a constant")
        return list(known.ravel().tolist())

    def sizes(self, place: int) -> list[Size]:
        """Return the elements of a small tensor of integers, which need not be a constant."""
        if (value := self.raw(place)).known is not None:
            return [*self.numbers(place)]
        if None in value.sizes:
            raise Unsupported(f"the length of its input {place} is unknown")
        flat = value.cast("int64").reshape(count := int(np.prod(np.array(value.sizes))))
        return [flat.slice({0: (n, n + 1, 1)}) for n in range(count)]

    def activated(self, value: Value) -> Value:
        """Apply the operator's own activation."""
        kind = self.option("fusedActivationFunction")
        if kind in _LIMITS:
            return value.op("Clip", *_LIMITS[kind])
        if kind == _ACTIVATION.RELU:
            return value.op("Relu") if value.dtype.kind == "f" else value.op("Max", 0)
        if kind == _ACTIVATION.SIGN_BIT:
            raise Unsupported("its activation is SIGN_BIT")
        return value.op("Tanh") if kind == _ACTIVATION.TANH else value

    def finished(self, value: Value) -> Value:
        """Apply the activation, and return the result in the output's type."""
        return self.outputs[0].store(self.activated(value))


Rule = Callable[[Layer], Value | Stored | Sequence[Value | Stored]]
"""Gives the outputs. A float is then rounded to its tensor's scales, and an integer is taken as stored."""
