"""What these float32 kernels have in common."""

from __future__ import annotations

from collections.abc import Sequence

from tvm import ir, relax, tirx

from farm.compiler import rewrite
from farm.compiler import statements as s
from farm.compiler.cpu import functions, passes, products
from farm.compiler.inspection import RULE, shape_of
from farm.compiler.statements import Expr

FLOAT = "float32"


def buffers(operands: Sequence[relax.Expr], replaced: ir.Call) -> list[tirx.Buffer]:
    return [s.buffer("tensor", shape_of(each), FLOAT, "global") for each in (*operands, replaced)]


def call(
    builder: relax.BlockBuilder,
    name: str,
    rule: str,
    parameters: Sequence[tirx.Buffer],
    body: tirx.Stmt,
    operands: Sequence[relax.Expr],
) -> ir.Call:
    flags = {"tirx.is_scheduled": True, passes.SMALL_LOCALS: True, RULE: rule}
    return rewrite.written(builder, name, parameters, functions.expand(body), operands, flags)


def load(tensor: tirx.Buffer, place: Sequence[Expr]) -> Expr:
    """With broadcasting."""
    return tirx.BufferLoad(tensor, list(map(s.index, products.broadcast(place, shape_of(tensor)))))


def zero(*_: Expr) -> Expr:
    return tirx.const(0, FLOAT)
