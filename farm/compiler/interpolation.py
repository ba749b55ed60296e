"""A weighted sum of a few elements along one axis, as in Resize.

It stays an abstract call until the layout has been chosen, and then becomes a kernel of its own.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

from tvm import ir, relax, te

from farm.compiler import rewrite
from farm.compiler.inspection import packed_name

_NAME = "farm.interpolate"


def along(x: relax.Expr, axis: int, indices: relax.Expr, weights: relax.Expr) -> relax.Expr:
    """Both tables are by tap and output."""
    shape = list(x.ty.shape)
    shape[axis] = indices.ty.shape[1]
    result = relax.TensorType(shape, x.ty.dtype)
    return relax.call_pure_packed(_NAME, x, relax.ShapeExpr([axis]), indices, weights, ty_args=result)


def axis_of(call: ir.Call) -> int | None:
    """None for any other call."""
    return int(call.args[2].values[0]) if packed_name(call) == _NAME else None


def moved(call: ir.Call, x: relax.Expr, axis: int) -> relax.Expr:
    return along(x, axis, *call.args[3:])


def lower(builder: relax.BlockBuilder, call: ir.Call) -> relax.Expr | None:
    if (axis := axis_of(call)) is None:
        return None

    def compute(x: te.Tensor, indices: te.Tensor, weights: te.Tensor) -> te.Tensor:
        def element(*i: Any) -> Any:
            terms = (
                x(*i[:axis], indices[tap, i[axis]], *i[axis + 1 :]) * weights[tap, i[axis]]
                for tap in range(int(indices.shape[0]))
            )
            return functools.reduce(operator.add, terms)

        return te.compute(list(call.ty.shape), element, "interpolated")

    return rewrite.kernel(builder, "interpolate", compute, call.args[1], *call.args[3:])
