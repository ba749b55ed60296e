"""The graph rewrites of the default CPU schedule, in order."""

from __future__ import annotations

from functools import partial

from tvm import IRModule, ir, relax

from farm.compiler import as_conv2d, layout, rewrite
from farm.compiler.cpu import convolution, products
from farm.compiler.cpu.machine import Machine, machine_of
from farm.compiler.inspection import operator_name
from farm.compiler.program import Algorithm
from farm.core.platform import Platform

_COMPUTATIONS = {"relax.matmul": products.matmul, "relax.nn.conv2d": convolution.conv2d}


def lower(mod: IRModule, platform: Platform, algorithm: Algorithm | None) -> IRModule:
    machine = machine_of(platform)
    steps: list[rewrite.Rewrite] = [
        as_conv2d.convert,
        layout.channels_last,
        rewrite.fold_layouts,
        partial(convolution.choose_winograd, machine, algorithm),
        partial(_compute, machine),
    ]
    for step in steps:
        mod = rewrite.apply(mod, step)
    return mod


def _compute(machine: Machine, builder: relax.BlockBuilder, call: ir.Call) -> relax.Expr | None:
    computation = _COMPUTATIONS.get(operator_name(call) or "")
    return computation(machine, builder, call) if computation else None
