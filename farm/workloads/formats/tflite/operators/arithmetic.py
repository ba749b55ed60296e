"""Operators that work on each element alone, and the Fourier transform."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from farm.workloads.formats.tflite import file
from farm.workloads.formats.tflite.graph import Value
from farm.workloads.formats.tflite.layer import Layer, Rule, Stored

TABLE_ERROR = 2.0**-11
"""For 16-bit tensors LiteRT interpolates in a table of 512 values."""


def tabulated(layer: Layer, result: Value) -> Value:
    output = layer.outputs[0]
    return result.approximate(TABLE_ERROR) if output.scales and output.dtype == np.int16 else result


def _plain(kind: str) -> Rule:
    return lambda layer: layer.activated(layer.real().op(kind, *map(layer.real, range(1, len(layer.inputs)))))


def _curve(function: Callable[[Value], Value]) -> Rule:
    return lambda layer: tabulated(layer, function(layer.real()))


def _clip(low: int, high: int) -> Rule:
    return lambda layer: layer.real().op("Clip", low, high)


def _floor_div(layer: Layer) -> Value:
    a, b = layer.real(), layer.real(1)
    return (a / b).op("Floor") if a.dtype.kind == "f" else (a - a.op("Mod", b)) / b


def _floor_mod(layer: Layer) -> Value:
    a, b = layer.real(), layer.real(1)
    if a.dtype.kind != "f":
        return a.op("Mod", b)
    rest = a.op("Mod", b, fmod=1)
    return (rest + b).where(rest * b.op("Sign") < 0, rest)


def _squared(x: Value) -> Value:
    return x * x


def _prelu(layer: Layer) -> Value:
    x, slopes = layer.real(), layer.stored(1).folded()
    return x.op("PRelu", slopes) if slopes.rank <= x.rank else (x * slopes).where(x < 0, x)


def _logistic(layer: Layer) -> Value:
    """Sigmoid in onnxruntime is off by 1e-7, which is all that a small probability has. Its Exp is not."""
    x, output = layer.real(), layer.outputs[0]
    if output.is_result and not output.scales:
        return ((x * -1).op("Exp") + 1).op("Reciprocal")
    return tabulated(layer, x.op("Sigmoid"))


def _gelu(layer: Layer) -> Value:
    kind = "tanh" if layer.option("approximate") else "none"
    return tabulated(layer, layer.real().op("Gelu", approximate=kind))


def _atan2(layer: Layer) -> Value:
    y, x = layer.real(), layer.real(1)
    angle = (y / x).op("Atan").where(y.op("Equal", 0).op("Not"), 0)
    return (angle + y.like(-math.pi).where(y < 0, math.pi)).where(x < 0, angle)


def _right_shift(layer: Layer) -> Value:
    """As a division that rounds down, since ONNX shifts no signed integers."""
    bits = layer.raw().dtype.itemsize * 8
    x, by = layer.raw().cast("int64"), layer.raw(1).cast("int64").op("Clip", 0, bits - 1)
    divisor = x.like(1 << np.arange(bits, dtype=np.int64)).take(by)
    return (x - x.op("Mod", divisor)) / divisor


def _select(layer: Layer) -> Value:
    condition, first = layer.raw(), layer.raw(1)
    if layer.kind == "SELECT" and condition.rank == 1:
        condition = condition.unsqueeze(*range(1, first.rank))
    return first.where(condition, layer.raw(2))


def _cast(layer: Layer) -> Value | Stored:
    output, x = layer.outputs[0], layer.raw()
    if file.type_name(output.tensor) == "complex64":
        real = x.cast("float32")
        return Stored(real, imaginary=layer.stored().imaginary or real.like(0).expand(*x.all_sizes()))
    return x.cast(output.dtype)


def _fake_quant(layer: Layer) -> Value:
    low, high = np.float32(layer.option("min")), np.float32(layer.option("max"))
    top = (1 << layer.option("numBits")) - 1
    scale = (high - low) / np.float32(top)
    zero = np.float32(np.clip(np.floor(-low / scale + 0.5), 0, top))
    start, end = float(-zero * scale), float((top - zero) * scale)
    steps = (layer.real().op("Clip", start, end) - start) * float(1 / scale)
    return (steps + 0.5).op("Floor") * float(scale) + start


def _bucketize(layer: Layer) -> Value:
    boundaries = np.asarray(layer.option("boundaries"), np.float32)
    passed = layer.raw().cast("float32").unsqueeze(-1).op("GreaterOrEqual", boundaries)
    return passed.cast("int32").reduce("Sum", [-1])


def _rfft(layer: Layer) -> Stored:
    x, (rows, length) = layer.real().unsqueeze(-1), layer.numbers(1)
    spectrum = x.op("DFT", np.asarray(length), np.asarray(-2), onesided=1)
    if (rows, x.sizes[-3]) != (1, 1):
        spectrum = spectrum.op("DFT", np.asarray(rows), np.asarray(-3))
    spectrum.shape = (*x.sizes[:-3], rows, length // 2 + 1, 2)
    return Stored(spectrum.take(0, -1), imaginary=spectrum.take(1, -1))


def _imaginary(layer: Layer) -> Value:
    part = layer.stored().imaginary
    assert part is not None
    return part


def _random(kind: str) -> Rule:
    return lambda layer: layer.graph.constant(np.zeros((), np.float32)).expand(*layer.sizes(0)).op(kind)


def _multinomial(layer: Layer) -> Value:
    return layer.real().op("Multinomial", sample_size=layer.numbers(1)[0])


_SAME = {
    **{name.upper(): name for name in ("Abs", "Add", "Ceil", "Floor", "Mul", "Neg", "Round", "Sign", "Sub")},
    **{name.upper(): name for name in ("Equal", "Greater", "Less", "Relu")},
    **{f"LOGICAL_{name.upper()}": name for name in ("And", "Not", "Or")},
    "GREATER_EQUAL": "GreaterOrEqual",
    "LESS_EQUAL": "LessOrEqual",
    "BITWISE_XOR": "BitwiseXor",
    "MAXIMUM": "Max",
    "MINIMUM": "Min",
    "STABLEHLO_MAXIMUM": "Max",
    "STABLEHLO_MINIMUM": "Min",
    "STABLEHLO_ADD": "Add",
    "STABLEHLO_MULTIPLY": "Mul",
}
_CURVES = {name.upper(): name for name in ("Cos", "Elu", "Exp", "Log", "Sin", "Sqrt", "Tanh")}

RULES: dict[str, Rule] = {
    **{name: _plain(kind) for name, kind in _SAME.items()},
    **{name: _curve(operator.methodcaller("op", kind)) for name, kind in _CURVES.items()},
    "ADD_N": lambda layer: functools.reduce(Value.__add__, map(layer.real, range(len(layer.inputs)))),
    "ATAN2": _atan2,
    "BUCKETIZE": _bucketize,
    "CAST": _cast,
    "COMPLEX_ABS": lambda layer: (_squared(layer.raw()) + _squared(_imaginary(layer))).op("Sqrt"),
    "DENSIFY": lambda layer: layer.stored(),
    "DEQUANTIZE": Layer.real,
    "DIV": _plain("Div"),
    "FAKE_QUANT": _fake_quant,
    "FLOOR_DIV": _floor_div,
    "FLOOR_MOD": _floor_mod,
    "GELU": _gelu,
    "HARD_SWISH": _plain("HardSwish"),
    "IMAG": _imaginary,
    "LEAKY_RELU": lambda layer: layer.real().op("LeakyRelu", alpha=float(layer.option("alpha"))),
    "LOGISTIC": _logistic,
    "MULTINOMIAL": _multinomial,
    "NOT_EQUAL": lambda layer: layer.real().op("Equal", layer.real(1)).op("Not"),
    "POW": _plain("Pow"),
    "PRELU": _prelu,
    "QUANTIZE": Layer.real,
    "RANDOM_STANDARD_NORMAL": _random("RandomNormalLike"),
    "RANDOM_UNIFORM": _random("RandomUniformLike"),
    "REAL": Layer.raw,
    "RELU6": _clip(0, 6),
    "RELU_0_TO_1": _clip(0, 1),
    "RELU_N1_TO_1": _clip(-1, 1),
    "RFFT2D": _rfft,
    "RIGHT_SHIFT": _right_shift,
    "RSQRT": _curve(lambda x: x.op("Sqrt").op("Reciprocal")),
    "SELECT": _select,
    "SELECT_V2": _select,
    "SQUARE": lambda layer: _squared(layer.real()),
    "SQUARED_DIFFERENCE": lambda layer: _squared(layer.real() - layer.real(1)),
}
