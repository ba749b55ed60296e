"""Products of 8-bit tensors and known 8-bit weights, summed exactly in int32.

With x the stored tensor, z its zero point, and the weights w = v + c such that v fits in int8:
Σ (x - z) w = Σ x v + c Σ x - z Σ w. Only the first term is a real product.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from tvm import ir, relax

from farm.compiler import rewrite
from farm.compiler.inspection import open_tensor_of, operator_name
from farm.compiler.quantized import operands
from farm.compiler.quantized.operands import Activation
from farm.compiler.quantized.placement import Placement
from farm.workloads.tensors import Array

_INT8 = np.iinfo(np.int8)


def in_integers(placement: Placement, builder: relax.BlockBuilder, call: ir.Call) -> relax.Expr | None:
    if (name := operator_name(call)) not in ("relax.matmul", "relax.nn.conv2d") or not open_tensor_of(
        call.ty
    ):
        return None
    x = operands.activation(builder, call.args[0])
    if x is None or (w := operands.weights(builder, call.args[1])) is None:
        return None
    is_matmul = name == "relax.matmul"
    if is_matmul and (w.steps.ndim != 2 or x.data.ty.ndim < 2):
        return None
    axis = 1 if is_matmul else call.attrs.kernel_layout.index("O")
    rest = tuple(each for each in range(w.steps.ndim) if each != axis)
    low, high, scales = w.steps.min(rest), w.steps.max(rest), w.scales.max(rest)
    if (high - low > _INT8.max - _INT8.min).any() or (scales != w.scales.min(rest)).any():
        return None
    offsets = np.where((low >= _INT8.min) & (high <= _INT8.max), 0, low - _INT8.min).astype(np.int32)
    narrow = (w.steps - np.expand_dims(offsets, rest)).astype(np.int8)
    groups = 1 if is_matmul else int(call.attrs.groups)
    if groups > 1 and groups == len(scales) and w.steps.shape[call.attrs.kernel_layout.index("I")] == 1:
        narrow, offsets = (
            w.steps.astype(np.int16),
            np.zeros_like(offsets),
        )  # A depthwise one widens them anyway.
    if groups > 1 and offsets.any():
        return None
    x = placement.preferred(builder, x)
    multiply = _matmul(x) if is_matmul else _convolution(builder, x, call.attrs)
    shape = [-1] + [1] * (0 if is_matmul else 3 - call.attrs.out_layout.index("C"))
    sums = multiply(narrow)
    if offsets.any():
        totals = multiply(np.ones_like(narrow.take([0], axis)))
        sums = relax.op.add(relax.op.multiply(totals, rewrite.as_constant(offsets.reshape(shape))), sums)
    return _centred(sums, x, w.steps.sum(rest, np.int32).reshape(shape), scales.reshape(shape))


def _matmul(x: Activation) -> Callable[[Array], relax.Expr]:
    return lambda weights: relax.op.matmul(x.data, rewrite.as_constant(weights), "int32")


def _convolution(
    builder: relax.BlockBuilder, x: Activation, attributes: ir.Attrs
) -> Callable[[Array], relax.Expr]:
    top, left, bottom, right = map(int, attributes.padding)
    sides = {"H": (top, bottom), "W": (left, right)}
    widths = [width for axis in attributes.data_layout for width in sides.get(axis, (0, 0))]
    image = builder.emit(_padded(x, widths)) if any(widths) else x.data
    rest = (attributes.dilation, attributes.groups, attributes.data_layout, attributes.kernel_layout)
    return lambda weights: relax.op.nn.conv2d(
        image, rewrite.as_constant(weights), attributes.strides, 0, *rest, attributes.out_layout, "int32"
    )


def _padded(x: Activation, widths: Sequence[int]) -> relax.Expr:
    """With the zero point. One that is not known yet is what `zero ^ 0` leaves in the margins."""
    if isinstance(x.zero, int):
        return relax.op.nn.pad(x.data, widths, pad_value=float(x.zero))
    zero = relax.op.astype(x.zero, x.data.ty.dtype)
    return relax.op.bitwise_xor(relax.op.nn.pad(relax.op.bitwise_xor(x.data, zero), widths), zero)


def _centred(sums: relax.Expr, x: Activation, weight_sums: Array, scales: Array) -> relax.Expr:
    if not isinstance(x.zero, int):
        return relax.op.subtract(sums, relax.op.multiply(x.zero, rewrite.as_constant(weight_sums)))
    if x.scale is None:
        return relax.op.subtract(sums, rewrite.as_constant(x.zero * weight_sums)) if x.zero else sums
    scales = scales.astype(np.float64) * x.scale
    scaled = relax.op.multiply(
        relax.op.astype(sums, "float32"), rewrite.as_constant(scales.astype(np.float32))
    )
    shift = rewrite.as_constant((-x.zero * scales * weight_sums).astype(np.float32))
    return relax.op.add(scaled, shift) if x.zero else scaled
