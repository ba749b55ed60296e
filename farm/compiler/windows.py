"""Slices, padding and reshapes of tensors whose sizes are open, where TVM's are slow or lose the sizes.

A window stays an abstract call until the layout has been chosen, and then fuses with its neighbours.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from tvm import IRModule, ir, relax, te, tirx

from farm.compiler import rewrite, sizes
from farm.compiler.inspection import open_tensor_of, operator_name, packed_name, shape_of
from farm.compiler.sizes import Size
from farm.compiler.statements import ravel, unravel

_NAME = "farm.window"
_RESHAPE = "farm.reshape"


def call(
    x: relax.Expr,
    shape: Sequence[Size],
    starts: Sequence[Size],
    steps: Sequence[Size],
    fill: relax.Expr | None = None,
) -> relax.Expr:
    """Give `x[start + step * index]` along each axis. Without a scalar `fill`, all must lie inside `x`."""
    lists = (relax.ShapeExpr(list(map(sizes.expression, each))) for each in (starts, steps))
    result = relax.TensorType(list(shape), x.ty.dtype)
    return relax.call_pure_packed(_NAME, x, *lists, *([] if fill is None else [fill]), ty_args=result)


def is_window(found: ir.Call) -> bool:
    return packed_name(found) == _NAME


def permuted(window: ir.Call, x: relax.Expr, axes: Sequence[int]) -> relax.Expr:
    """Return the same window on an operand whose axes are in this order."""
    shape, starts, steps = ([each[axis] for axis in axes] for each in _settings(window))
    return call(x, shape, starts, steps, *window.args[4:])


def lower(builder: relax.BlockBuilder, found: ir.Call) -> relax.Expr | None:
    if operator_name(found) == "relax.reshape":
        return _reshape(builder, found)
    if operator_name(found) == "relax.nn.pad" and found.attrs.pad_mode == "constant":
        x, firsts = found.args[0], [-int(each) for each in found.attrs.pad_width][::2]
        if (result := open_tensor_of(found.ty)) and sizes.is_open(*result.shape):
            fill = relax.const(found.attrs.pad_value, result.dtype)
            found = builder.normalize(call(x, result.shape, firsts, [1] * len(firsts), fill))
    if not is_window(found):
        return None
    (shape, starts, steps), lengths = _settings(found), shape_of(found.args[1])

    def compute(x: te.Tensor, fill: te.Tensor | None = None) -> te.Tensor:
        def element(*index: Any) -> Any:
            places = [i * step + start for i, start, step in zip(index, starts, steps, strict=True)]
            if fill is None:
                return x(*places)
            inside = []
            for place, start, size, length in zip(places, starts, shape, lengths, strict=True):
                inside += [] if sizes.never_negative(start) else [place >= 0]
                inside += [] if sizes.never_negative(length - start - size) else [place < length]
            return tirx.if_then_else(tirx.all(True, *inside), x(*places), fill())

        return te.compute(shape, element, "window")

    return rewrite.computation(builder, "window", compute, found.args[1], *found.args[4:])


def without_copies(mod: IRModule) -> IRModule:
    """After fusion, a reshape that is a kernel of its own becomes a view."""

    def view(builder: relax.BlockBuilder, found: ir.Call) -> relax.Expr | None:
        is_reshape = operator_name(found) == "relax.call_tir" and _RESHAPE in mod[found.args[0]].attrs
        return relax.op.reshape(found.args[1][0], found.ty.shape) if is_reshape else None

    return rewrite.apply(mod, view)


def _settings(window: ir.Call) -> list[Sequence[Size]]:
    return [shape_of(window), *(list(map(sizes.of, each.values)) for each in window.args[2:4])]


def _reshape(builder: relax.BlockBuilder, found: ir.Call) -> relax.Expr | None:
    """TVM's would divide by every open size for each element."""
    given, result = open_tensor_of(found.args[0].ty), open_tensor_of(found.ty)
    if given is None or result is None or not sizes.is_open(*given.shape, *result.shape):
        return None
    old, new = given.shape, result.shape

    def compute(x: te.Tensor) -> te.Tensor:
        def element(*index: Any) -> Any:
            groups = _groups(old, new)
            return x(*(i for was, now in groups for i in unravel(ravel(index[now], new[now]), old[was])))

        return te.compute(new, element, "reshaped")

    return rewrite.computation(builder, "reshape", compute, found.args[0], attributes={_RESHAPE: True})


def _groups(old: Sequence[Size], new: Sequence[Size]) -> Iterator[tuple[slice, slice]]:
    """Cut both shapes wherever they have the same number of elements before the cut."""
    was = now = 0
    for first in range(1, len(old)):
        same = (n for n in range(now, len(new) + 1) if math.prod(old[was:first]) == math.prod(new[now:n]))
        if (second := next(same, None)) is not None:
            yield slice(was, first), slice(now, second)
            was, now = first, second
    yield slice(was, None), slice(now, None)
