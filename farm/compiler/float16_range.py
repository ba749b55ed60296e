"""Keeps float16 squares, exponentials and sums in float32, until a root or a division makes them small again.

The square of 256 already overflows float16, and exporters write norms and softmaxes out in such steps.
"""

from __future__ import annotations

from tvm import ir, relax

from farm.compiler import rewrite
from farm.compiler.inspection import operator_name


def _named(*names: str) -> frozenset[str]:
    return frozenset(f"relax.{name}" for name in names)


_GROWING = _named("power", "square", "exp", "sum", "variance")
_PASSING = _named("add", "subtract", "multiply", "mean", "max", "maximum", "minimum", "clip", "negative")
_MOVING = _named("reshape", "expand_dims", "squeeze", "broadcast_to")
_SHRINKING = _named("sqrt", "rsqrt", "divide", "log", "tanh")


class Widening:
    def __init__(self) -> None:
        self._large: set[relax.Expr] = set()

    def __call__(self, builder: relax.BlockBuilder, call: ir.Call) -> relax.Expr | None:
        if not _is_float16(call):
            return None
        name, wide = operator_name(call), [self._unrounded(builder, each) for each in call.args]
        is_square = name == "relax.multiply" and call.args[0].same_as(call.args[1])
        follows = name in _PASSING | _MOVING | _SHRINKING and any(each is not None for each in wide)
        if not (name in _GROWING or is_square or follows):
            return None
        for place, given in enumerate(call.args):
            if wide[place] is None:
                wide[place] = builder.emit(relax.op.astype(given, "float32")) if _is_float16(given) else given
        result = builder.emit(ir.Call(call.op, wide, call.attrs))
        if name not in _SHRINKING:
            self._large.add(result)
        return relax.op.astype(result, "float16")

    def _unrounded(self, builder: relax.BlockBuilder, value: relax.Expr) -> relax.Expr | None:
        call = rewrite.source(builder, value)
        return call.args[0] if operator_name(call) == "relax.astype" and call.args[0] in self._large else None


def _is_float16(value: relax.Expr) -> bool:
    return isinstance(value.ty, relax.TensorType) and str(value.ty.dtype) == "float16"
