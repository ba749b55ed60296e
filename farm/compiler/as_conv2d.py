"""Other convolutions as ordinary 2-D ones, so that they get the same layout and rules."""

from __future__ import annotations

import numpy as np
from tvm import ir, relax, te

from farm.compiler import rewrite
from farm.compiler.inspection import open_tensor_of, operator_name, shape_of
from farm.compiler.sizes import bounds


def convert(builder: relax.BlockBuilder, call: ir.Call) -> relax.Expr | None:
    name = operator_name(call)
    if name == "relax.nn.conv1d" and _layouts(call) == ("NCW", "OIW", "NCW"):
        return _one_row(call)
    if name == "relax.nn.conv2d_transpose" and _layouts(call) == ("NCHW", "IOHW", "NCHW"):
        return _transposed(builder, call)
    return None


def _layouts(call: ir.Call) -> tuple[str, str, str]:
    return call.attrs.data_layout, call.attrs.kernel_layout, call.attrs.out_layout


def _one_row(call: ir.Call) -> relax.Expr:
    attrs = call.attrs
    image, weights = (relax.op.expand_dims(operand, 2) for operand in call.args)
    window = (1, *attrs.strides), (0, attrs.padding[0], 0, attrs.padding[1]), (1, *attrs.dilation)
    return relax.op.squeeze(
        relax.op.nn.conv2d(image, weights, *window, attrs.groups, out_dtype=attrs.out_dtype), 2
    )


def _transposed(builder: relax.BlockBuilder, call: ir.Call) -> relax.Expr | None:
    """With stride s, every s-th output uses every s-th tap: s² small convolutions, interleaved."""
    attrs, result = call.attrs, open_tensor_of(call.ty)
    weights = rewrite.constant(builder, call.args[1])
    if weights is None or result is None or tuple(attrs.dilation) != (1, 1):
        return None
    inputs, outputs, height, width = weights.shape
    (down, across), (top, left, *_), groups = (
        map(int, attrs.strides),
        map(int, attrs.padding),
        int(attrs.groups),
    )
    weights = np.pad(weights, [(0, 0), (0, 0), (0, -height % down), (0, -width % across)])
    rows, columns = weights.shape[2] // down, weights.shape[3] // across
    phases = weights.reshape(groups, -1, outputs, rows, down, columns, across)[:, :, :, ::-1, :, ::-1]
    filters = phases.transpose(0, 4, 6, 2, 1, 3, 5).reshape(-1, inputs // groups, rows, columns)
    # Sums that would only be cropped are left out.
    skipped = min(top // down, rows - 1), min(left // across, columns - 1)
    top, left = top - skipped[0] * down, left - skipped[1] * across
    before = rows - 1 - skipped[0], columns - 1 - skipped[1]
    needed = -(-(result.shape[2] + top) // down), -(-(result.shape[3] + left) // across)
    after = [max(0, bounds(needed[n] + skipped[n] - shape_of(call.args[0])[2 + n])[1]) for n in (0, 1)]
    sums = relax.op.nn.conv2d(
        call.args[0],
        rewrite.as_constant(filters),
        padding=(*before, *after),
        groups=groups,
        out_dtype=attrs.out_dtype,
    )

    def interleave(x: te.Tensor) -> te.Tensor:
        def element(item: ir.Var, row: ir.Var, column: ir.Var, channel: ir.Var) -> ir.Expr:
            row, column = row + top, column + left
            phase = (channel // outputs * down + row % down) * across + column % across
            return x(item, row // down, column // across, phase * outputs + channel % outputs)

        return te.compute((result.shape[0], *result.shape[2:], result.shape[1]), element, "interleaved")

    last = builder.emit(relax.op.permute_dims(sums, [0, 2, 3, 1]))
    return relax.op.permute_dims(
        builder.emit(rewrite.computation(builder, "interleave", interleave, last)), [0, 3, 1, 2]
    )
