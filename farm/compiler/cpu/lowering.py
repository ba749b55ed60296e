"""The graph rewrites of the default CPU schedule, in order."""

from __future__ import annotations

from functools import partial

from tvm import IRModule

from farm.compiler import as_conv2d, layout, recurrence, rewrite
from farm.compiler.cpu import attention, convolution, products, recurrent
from farm.compiler.cpu.machine import machine_of
from farm.compiler.program import Algorithm
from farm.core.platform import Platform


def lower(mod: IRModule, platform: Platform, algorithm: Algorithm | None) -> IRModule:
    machine = machine_of(platform)
    steps: list[rewrite.Rewrite] = [
        rewrite.first_of(
            as_conv2d.convert,
            partial(attention.fuse, machine),
            partial(recurrent.fuse, machine),
            recurrence.unroll,
        ),
        layout.channels_last,
        rewrite.fold_layouts,
        rewrite.first_of(partial(convolution.choose_winograd, machine, algorithm), convolution.by_taps),
        rewrite.first_of(partial(products.matmul, machine, {}), partial(convolution.conv2d, machine)),
    ]
    for step in steps:
        mod = rewrite.apply(mod, step)
    return mod
