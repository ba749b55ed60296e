"""8-bit products on a GPU: four values along the sum are one 32-bit word, multiplied in one instruction."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np
import tvm_ffi
from tvm import ir, relax, te, tirx

from farm.compiler import rewrite
from farm.compiler.convolution import Convolution, convolution_of
from farm.compiler.inspection import open_tensor_of, operator_name
from farm.workloads.tensors import Array

_DOT = "farm_dot"
_BYTES = 4
_CUDA = f"""
#if __CUDA_ARCH__ >= 610
#define {_DOT}(a, b, sum) __dp4a((int)(a), (int)(b), (int)(sum))
#else
#define farm_byte(a, n) ((int)(signed char)((a) >> 8 * n))
#define farm_term(a, b, n) (farm_byte(a, n) * farm_byte(b, n))
#define {_DOT}(a, b, sum) \\
  ((sum) + farm_term(a, b, 0) + farm_term(a, b, 1) + farm_term(a, b, 2) + farm_term(a, b, 3))
#endif
"""
# The driver's compiler knows its extensions, so the device need not be asked for them.
_OPENCL = f"""
#ifndef {_DOT}
#if defined(cl_arm_integer_dot_product_int8)
#pragma OPENCL EXTENSION cl_arm_integer_dot_product_int8 : enable
#define {_DOT}(a, b, sum) ((sum) + arm_dot(as_char4(a), as_char4(b)))
#elif defined(__opencl_c_integer_dot_product_input_4x8bit)
#define {_DOT}(a, b, sum) ((sum) + dot(as_char4(a), as_char4(b)))
#else
#define farm_term(a, b, n) (as_char4(a).s##n * as_char4(b).s##n)
#define {_DOT}(a, b, sum) \\
  ((sum) + farm_term(a, b, 0) + farm_term(a, b, 1) + farm_term(a, b, 2) + farm_term(a, b, 3))
#endif
#endif
"""


def define_in_sources() -> None:
    for kind, macros in (("cuda", _CUDA), ("opencl", _OPENCL)):
        tvm_ffi.register_global_func(
            f"tvm_callback_{kind}_postproc", functools.partial(_defined, macros), True
        )


def dot(first: Any, second: Any, total: Any = 0) -> Any:
    return tirx.call_pure_extern("int32", _DOT, first, second, total)


def factors(term: Any) -> tuple[ir.Expr, ir.Expr] | None:
    """Of a `dot`."""
    is_dot = operator_name(term) == "tirx.call_pure_extern" and term.args[0].value == _DOT
    return (term.args[1], term.args[2]) if is_dot else None


def lower(shared: dict[object, relax.Expr], builder: relax.BlockBuilder, call: ir.Call) -> relax.Expr | None:
    """`shared` keeps the words of a tensor that several products read."""
    name = operator_name(call)
    if name not in ("relax.matmul", "relax.nn.conv2d") or {str(each.ty.dtype) for each in call.args} != {
        "int8"
    }:
        return None
    if str(call.ty.dtype) != "int32" or (known := rewrite.constant(builder, call.args[1])) is None:
        return None

    def words(axis: int) -> relax.Expr:
        if (key := (call.args[0], axis)) not in shared:
            shared[key] = builder.emit_te(_packed, call.args[0], axis, primfunc_name_hint="words")
        return shared[key]

    if name == "relax.matmul":
        if known.ndim != 2 or (result := open_tensor_of(call.ty)) is None:
            return None
        return _matmul(builder, words(len(result.shape) - 1), known, result.shape)
    layout = str(call.attrs.data_layout)
    conv = convolution_of(builder, call, layout)
    if conv is None or conv.groups > 1 or any(conv.padding):
        return None
    return _convolution(builder, words(layout.index("C")), conv, layout)


def _matmul(
    builder: relax.BlockBuilder, rows: relax.Expr, matrix: Array, shape: tuple[int, ...]
) -> relax.Expr:
    def compute(a: te.Tensor, b: te.Tensor) -> te.Tensor:
        k = te.reduce_axis((0, b.shape[0]), "k")
        return te.compute(shape, lambda *i: te.sum(dot(a(*i[:-1], k), b(k, i[-1])), k), "matmul")

    return rewrite.kernel(builder, "matmul", compute, rows, rewrite.as_constant(_as_words(matrix, 0)))


def _convolution(
    builder: relax.BlockBuilder, image: relax.Expr, conv: Convolution, layout: str
) -> relax.Expr:
    order = "yxCO" if layout == "NHWC" else "OCyx"
    weights = _as_words(conv.weights, 1).transpose(["OCyx".index(axis) for axis in order])
    sizes = dict(zip(order, weights.shape, strict=True))

    def compute(pixels: te.Tensor, w: te.Tensor) -> te.Tensor:
        at = {axis: te.reduce_axis((0, sizes[axis]), f"k{axis}") for axis in order if axis != "O"}

        def element(*index: Any) -> Any:
            own = dict(zip(layout, index, strict=True))
            place = {"N": own["N"], "C": at["C"]}
            for number, (axis, tap) in enumerate((("H", "y"), ("W", "x"))):
                place[axis] = own[axis] * conv.stride[number] + at[tap] * conv.dilation[number]
            weight = w(*(at.get(axis, own["C"]) for axis in order))
            return te.sum(dot(pixels(*map(place.get, layout)), weight), list(at.values()))

        return te.compute([conv.result["NHWC".index(axis)] for axis in layout], element, "conv2d")

    return rewrite.kernel(builder, "conv2d", compute, image, rewrite.as_constant(weights))


def _packed(tensor: te.Tensor, axis: int) -> te.Tensor:
    """The last word repeats the last value, which meets weights of zero."""
    shape = list(map(int, tensor.shape))
    length, shape[axis] = shape[axis], -(-shape[axis] // _BYTES)

    def word(*index: Any) -> Any:
        def byte(n: int) -> Any:
            place = index[axis] * _BYTES + n
            place = tirx.min(place, length - 1) if length % _BYTES else place
            value = tensor(*index[:axis], place, *index[axis + 1 :]).astype("int32")
            return (value & 0xFF if n < _BYTES - 1 else value) * (1 << 8 * n)

        return functools.reduce(operator.or_, map(byte, range(_BYTES)))

    return te.compute(shape, word, "words")


def _as_words(weights: Array, axis: int) -> Array:
    last = np.moveaxis(weights, axis, -1)
    last = np.pad(last, [*[(0, 0)] * (last.ndim - 1), (0, -last.shape[-1] % _BYTES)])
    return np.moveaxis(np.ascontiguousarray(last).view("<i4"), -1, axis)


def _defined(macros: str, source: str, _target: object) -> str:
    return macros + source if _DOT in source else source
