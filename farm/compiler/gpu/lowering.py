"""The graph rewrites of the default schedule for GPUs other than Mali.

With channels last, the terms of a convolution's sum lie next to each other, and are loaded as vectors.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from tvm import IRModule, ir, relax, te

from farm.compiler import as_conv2d, layout, rewrite
from farm.compiler.convolution import Convolution, convolution_of, depthwise
from farm.compiler.inspection import operator_name
from farm.compiler.quantized import words


def lower(mod: IRModule) -> IRModule:
    products = rewrite.first_of(partial(words.lower, {}), _conv2d)
    for step in (as_conv2d.convert, layout.channels_last, rewrite.fold_layouts, products):
        mod = rewrite.apply(mod, step)
    return mod


def cumsum_without_lockstep(builder: relax.BlockBuilder, call: ir.Call) -> relax.Expr | None:
    """Avoid TVM's kernel for the last axis, which is right only where 32 threads run in step."""
    if operator_name(call) != "relax.cumsum" or call.attrs.axis is None:
        return None
    last = call.ty.ndim - 1
    if int(call.attrs.axis) not in (-1, last):
        return None
    column = builder.emit(relax.op.expand_dims(call.args[0], -1))
    sums = ir.Call(call.op, [column], rewrite.changed_attributes(call.attrs, axis=last))
    return relax.op.squeeze(builder.emit(sums), [-1])


def _conv2d(builder: relax.BlockBuilder, call: ir.Call) -> relax.Expr | None:
    conv = convolution_of(builder, call, "NHWC")
    if conv is None:
        return None
    if conv.groups == conv.image[3] == conv.result[3]:
        return depthwise(builder, call.args[0], conv)
    direct = _direct(builder, call.args[0], conv)
    return direct if conv.groups == 1 else relax.op.reshape(builder.emit(direct), conv.result)


def _direct(builder: relax.BlockBuilder, image: relax.Expr, conv: Convolution) -> relax.Expr:
    """With several groups, the result has an axis for them before its channels."""
    outputs, depth, *window = conv.weights.shape
    channels = [outputs] if conv.groups == 1 else [conv.groups, outputs // conv.groups]
    weights = conv.weights.transpose(2, 3, 1, 0).reshape(*window, depth, *channels)

    def compute(pixels: te.Tensor, w: te.Tensor) -> te.Tensor:
        at = [te.reduce_axis((0, extent), f"k{axis}") for axis, extent in enumerate((*window, depth))]

        def element(*index: Any) -> Any:
            item, *corner = index[:3]
            y, x = (corner[axis] * conv.stride[axis] + at[axis] * conv.dilation[axis] for axis in (0, 1))
            channel = at[2] if conv.groups == 1 else index[3] * depth + at[2]
            value = conv.padded(pixels, item, y, x, channel)
            return te.sum(value * w(*at, *index[3:]).astype(conv.dtype), at)

        return te.compute((*conv.result[:3], *channels), element, "result")

    return rewrite.kernel(builder, "conv2d", compute, image, rewrite.as_constant(weights))
