"""Pads a picture whose colours come last, a row at a time. Its pixels are too short for vectors."""

from __future__ import annotations

import math

from tvm import ir, relax, tirx

from farm.compiler import rewrite
from farm.compiler import statements as s
from farm.compiler.cpu import blocks
from farm.compiler.cpu.written import kernel
from farm.compiler.inspection import operator_name, tensor_of
from farm.compiler.statements import Expr

_MOST_COLOURS = 3


def by_rows(builder: relax.BlockBuilder, call: ir.Call) -> relax.Expr | None:
    """This is for a model's input. A tensor that it computes is padded by the kernel that makes it."""
    if operator_name(call) != "relax.nn.pad" or call.attrs.pad_mode != "constant":
        return None
    widths, padded = list(map(int, call.attrs.pad_width)), tensor_of(call.ty)
    if not padded or padded.dtype != kernel.FLOAT or len(padded.shape) != 4 or any(widths[:2] + widths[6:]):
        return None
    items, height, width, colours = padded.shape
    if colours > _MOST_COLOURS or not isinstance(rewrite.source(builder, call.args[0]), ir.Var):
        return None
    top, bottom, left, right = widths[2:6]
    image, result = buffers = kernel.buffers(call.args, call)
    fill = tirx.const(call.attrs.pad_value, kernel.FLOAT)

    def row(number: Expr) -> tirx.Stmt:
        item, y = s.unravel(number, [items, height])

        def run(start: int, count: int, is_copy: bool) -> tirx.Stmt:
            def one(place: Expr) -> tirx.Stmt:
                x, colour = place // colours, place % colours
                value = image[item, y - top, x, colour] if is_copy else fill
                return s.store(result, [item, y, start + x, colour], value)

            return s.loop(count * colours, one)

        parts = [(0, left, False), (left, width - left - right, True), (width - right, right, False)]
        inner = s.together(*(run(*part) for part in parts if part[1]))
        return tirx.IfThenElse(tirx.all(y >= top, y < height - bottom), inner, run(0, width, False))

    body = s.loop(items * height, row, blocks.loop_kind(math.prod(padded.shape)))
    return kernel.call(builder, "pad", "row copies", buffers, body, [*call.args])
