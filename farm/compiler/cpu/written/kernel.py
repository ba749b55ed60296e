"""What these float32 kernels have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tvm import ir, relax, s_tir, tirx

from farm.compiler import statements as s
from farm.compiler.cpu import functions, passes, products
from farm.compiler.inspection import RULE
from farm.compiler.statements import Expr

FLOAT = "float32"

_OPAQUE = 8  # TVM's kOpaque: nothing is fused with it.


def shape(value: Any) -> tuple[int, ...]:
    return tuple(map(int, value.ty.shape))


def buffers(operands: Sequence[relax.Expr], replaced: ir.Call) -> list[tirx.Buffer]:
    return [s.buffer("tensor", shape(each), FLOAT, "global") for each in (*operands, replaced)]


def call(
    builder: relax.BlockBuilder,
    name: str,
    rule: str,
    parameters: Sequence[tirx.Buffer],
    body: tirx.Stmt,
    operands: Sequence[relax.Expr],
) -> ir.Call:
    func = tirx.PrimFunc(parameters, s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", body)))
    flags = dict.fromkeys(("s_tir", "tirx.noalias", "tirx.is_scheduled", passes.SMALL_LOCALS), True)
    func = functions.expand(func).with_attr({**flags, "op_pattern": _OPAQUE, RULE: rule})
    return relax.call_tir(
        builder.add_func(func, name), operands, relax.TensorType(parameters[-1].shape, FLOAT)
    )


def load(tensor: tirx.Buffer, place: Sequence[Expr]) -> Expr:
    """With broadcasting."""
    return tirx.BufferLoad(
        tensor, list(map(s.index, products.broadcast(place, list(map(int, tensor.shape)))))
    )


def zero(*_: Expr) -> Expr:
    return tirx.const(0, FLOAT)
