"""Gives a product's operands the types and the order that a `Dot` takes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tvm import ir, relax, te, tirx

from farm.compiler.cpu.dots import BFLOAT16, Dot
from farm.compiler.cpu.machine import Machine
from farm.compiler.cpu.options import Options
from farm.compiler.inspection import operator_name
from farm.core.runs.workload import Compute
from farm.workloads.tensors import Array

_DROPPED_BITS = 16
_HALF_OF_DROPPED = 1 << _DROPPED_BITS - 1


@dataclass(frozen=True)
class Operands:
    """Of one graph, which narrows each tensor once."""

    machine: Machine
    compute: Compute
    options: Options
    _narrowed: dict[relax.Expr, relax.Expr] = field(default_factory=dict)

    def dot(self, left: relax.Expr, weights: Array | None, total: str) -> Dot | None:
        if weights is None:
            return None
        types = (str(left.ty.dtype), weights.dtype.name, total)
        if types == ("float32",) * 3:
            return None if self.compute == Compute.INT8 else self.machine.dot(self.compute)
        if types == ("int16", "int16", "int32"):
            return self.machine.dot_of_int16
        dot = self.machine.dot(Compute.INT8)
        fits = dot and types[1:] == ("int8", "int32") and types[0] in ("int8", "uint8")
        return dot if dot and fits and np.can_cast(types[0], dot.left) else None

    def left(self, builder: relax.BlockBuilder, value: relax.Expr, dot: Dot) -> relax.Expr:
        if str(value.ty.dtype) == dot.left:
            return value
        if value not in self._narrowed:
            narrowed = (
                builder.call_te(_each(_to_bfloat16), value, primfunc_name_hint="to_bfloat16")
                if dot.left == BFLOAT16
                else relax.op.astype(value, dot.left)
            )
            self._narrowed[value] = builder.emit(narrowed)
        return self._narrowed[value]

    def add_narrowed(self, builder: relax.BlockBuilder, call: ir.Call) -> relax.Expr | None:
        """A skip connection reads an image as the convolutions do, so that it is stored only in 16 bits."""
        if operator_name(call) != "relax.add" or call.ty.ndim != 4 or str(call.ty.dtype) != "float32":
            return None
        return relax.op.add(
            *(
                builder.emit_te(
                    _each(lambda x: widened(x, "float32")), self._narrowed[each], primfunc_name_hint="widen"
                )
                if each in self._narrowed
                else each
                for each in call.args
            )
        )


def weights(array: Array, dot: Dot) -> Array:
    if dot.right == BFLOAT16:
        return ((array.view(np.uint32) + _HALF_OF_DROPPED) >> _DROPPED_BITS).astype(BFLOAT16)
    with np.errstate(over="ignore"):
        return array.astype(dot.right, copy=False)


def grouped(panels: Array, dot: Dot) -> Array:
    """[..., k, column] as [..., step, vector, the values of one step], with k padded to whole steps."""
    *outer, depth, columns = panels.shape
    panels = np.pad(panels, [*[(0, 0)] * len(outer), (0, -depth % dot.group), (0, 0)])
    steps = panels.reshape(*outer, -1, dot.group, columns // dot.lanes, dot.lanes)
    steps = np.moveaxis(steps, -3, -2 if dot.columns_last else -1)
    return steps.reshape(*steps.shape[:-2], -1)


def place(column: Any, step: Any, member: Any, dot: Dot) -> tuple[Any, Any, Any]:
    """In what `grouped` gives."""
    lane = column % dot.lanes
    return (
        step,
        column // dot.lanes,
        member * dot.lanes + lane if dot.columns_last else lane * dot.group + member,
    )


def widened(value: Any, dtype: str) -> Any:
    if dtype == "float32" and str(value.ty.dtype) == BFLOAT16:
        return tirx.reinterpret(dtype, value.astype("uint32") << tirx.const(_DROPPED_BITS, "uint32"))
    return value.astype(dtype)


def _to_bfloat16(value: Any) -> Any:
    """Halves round away from zero, which takes fewer instructions than to even and is as near."""
    bits = tirx.reinterpret("uint32", value) + tirx.const(_HALF_OF_DROPPED, "uint32")
    return (bits >> tirx.const(_DROPPED_BITS, "uint32")).astype(BFLOAT16)


def _each(convert: Callable[[Any], Any]) -> Callable[[te.Tensor], te.Tensor]:
    return lambda tensor: te.compute(tensor.shape, lambda *index: convert(tensor(*index)), "converted")
