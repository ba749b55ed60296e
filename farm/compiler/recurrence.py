"""An LSTM or a GRU with the usual gates, as an abstract call that holds its operands and its unrolled form.

A CPU makes it one kernel with a loop over time. Everywhere else, the unrolled form takes its place.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tvm import ir, relax

from farm.compiler.inspection import packed_name

_NAME = "farm.recurrence"


class Recurrence(NamedTuple):
    unrolled: relax.Expr
    """The result, by time, direction, item and unit. One more time at the end holds the last `carried`."""
    weighted: relax.Expr
    """The inputs' part of each gate, by direction and time together, and item."""
    weights: relax.Expr
    """Of the state, by direction, unit and gate. An LSTM has ONNX's four gates, and a GRU its three."""
    hidden: relax.Expr
    carried: relax.Expr
    """An LSTM's first cell state, or the bias that a GRU adds before it resets."""
    backwards: relax.Expr
    """A shape: 1 for each direction that starts at the end."""
    limit: relax.Expr
    """A constant: an LSTM clips its cell to this magnitude, unless it is 0."""


def call(operands: Sequence[relax.Expr], backwards: Sequence[bool], limit: float = 0) -> relax.Expr:
    directions = relax.ShapeExpr(list(map(int, backwards)))
    return relax.call_pure_packed(
        _NAME, *operands, directions, relax.const(limit, "float32"), ty_args=operands[0].ty
    )


def of(call: ir.Call) -> Recurrence | None:
    return Recurrence(*call.args[1:]) if packed_name(call) == _NAME else None


def unroll(builder: relax.BlockBuilder, call: ir.Call) -> relax.Expr | None:
    return None if (found := of(call)) is None else found.unrolled
