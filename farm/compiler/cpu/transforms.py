"""The rule for Winograd's transforms: all stages of one tile and one vector of channels, unrolled."""

from __future__ import annotations

from tvm import s_tir

from farm.compiler.cpu import blocks
from farm.compiler.cpu.blocks import Block
from farm.compiler.cpu.machine import Machine, largest_divisor
from farm.compiler.winograd import STAGE


def schedule(sch: s_tir.Schedule, block: Block, machine: Machine) -> str | None:
    if STAGE not in sch.get(block).annotations:
        return None
    size = int(sch.get(block).annotations[STAGE])
    stages = [block]
    while STAGE in sch.get(stages[-1]).annotations and (consumers := sch.get_consumers(stages[-1])):
        stages.append(consumers[0])
    last = stages.pop()
    if size:
        item, rows, columns, channels = sch.get_loops(last)
        (row, i), (column, j) = sch.split(rows, [None, size]), sch.split(columns, [None, size])
    else:
        i, j, item, row, column, channels = sch.get_loops(last)
    dtype = blocks.dtype(sch.get(block))
    width = largest_divisor(
        blocks.extent(sch, channels), machine.lanes(dtype) * (2 if dtype == "int16" else 1)
    )
    vectors, lanes = sch.split(channels, [None, width])
    sch.reorder(item, row, column, vectors, i, j, lanes)
    for stage in reversed(stages):
        sch.compute_at(stage, vectors, preserve_unit_loops=True)
        sch.set_scope(stage, 0, "local")
    for stage in (*stages, last):
        *unrolled, lanes = sch.get_loops(stage)[4:]
        for loop in unrolled:
            sch.unroll(loop)
        sch.vectorize(lanes)
    blocks.share_among_threads(sch, [item, row, column], blocks.size(sch.get(last).iter_vars))
    return "winograd transform"
