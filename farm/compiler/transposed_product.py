"""A product with a transposed second operand as one kernel, which reads that operand where it lies.

TVM's own pass for this raises on x times its own transpose, and on operands that are broadcast.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tvm import ir, relax, te

from farm.compiler import rewrite
from farm.compiler.inspection import operator_name, tensor_of


def fuse(builder: relax.BlockBuilder, call: ir.Call) -> relax.Expr | None:
    if operator_name(call) != "relax.matmul":
        return None
    turned = rewrite.source(builder, call.args[1])
    left, right, result = (tensor_of(each.ty) for each in (*call.args, call))
    if left is None or right is None or result is None or not _swaps_last_axes(turned):
        return None
    batch = result.shape[: -min(2, len(left.shape))]

    def matrix(index: Sequence[Any], shape: Sequence[int]) -> list[Any]:
        """Return the leading indices of an operand, which may be broadcast."""
        axes = range(len(batch) - len(shape[:-2]), len(batch))
        return [index[axis] if size == batch[axis] else 0 for axis, size in zip(axes, shape, strict=False)]

    def compute(a: te.Tensor, b: te.Tensor) -> te.Tensor:
        k = te.reduce_axis((0, a.shape[-1]), "k")

        def element(*index: Any) -> Any:
            first = a(*matrix(index, left.shape), *index[len(batch) : -1], k)
            second = b(*matrix(index, right.shape), index[-1], k)
            return te.sum(first.astype(result.dtype) * second.astype(result.dtype), k)

        return te.compute(list(call.ty.shape), element, "NT_matmul")

    return builder.call_te(compute, call.args[0], turned.args[0], primfunc_name_hint="NT_matmul")


def _swaps_last_axes(value: relax.Expr) -> bool:
    if operator_name(value) != "relax.permute_dims" or (rank := value.ty.ndim) < 2:
        return False
    axes = range(rank)[::-1] if value.attrs.axes is None else value.attrs.axes
    return [int(axis) % rank for axis in axes] == [*range(rank - 2), rank - 1, rank - 2]
