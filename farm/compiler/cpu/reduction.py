"""The rule for sums that run along memory, as in softmax and normalisation: one partial sum per lane."""

from __future__ import annotations

import math

from tvm import s_tir

from farm.compiler.cpu import blocks
from farm.compiler.cpu.blocks import Block
from farm.compiler.cpu.machine import Machine, largest_divisor
from farm.compiler.sizes import is_open

# Independent vectors of partial sums, which hide the latency of an addition.
_MOST_VECTORS = 4


def schedule(sch: s_tir.Schedule, block: Block, machine: Machine) -> str | None:
    node = sch.get(block)
    summed = blocks.axes(node, reduce=True)
    if not summed or not blocks.can_vectorize(node):
        return None
    if not any(blocks.is_contiguous(load, summed[-1]) for load in blocks.operands(node)):
        return None
    lanes, length = machine.lanes(blocks.dtype(node)), blocks.size(summed[-1:])
    # A long sum takes whole vectors even where they leave a remainder.
    vector = (
        lanes
        if length >= _MOST_VECTORS * lanes or (length > lanes and length % 4)
        else math.gcd(length, lanes)
    )
    # The partial sums are added up one by one at the end, so a short sum gets few.
    most = min(_MOST_VECTORS * lanes, max(lanes, math.isqrt(length)))
    width = vector * largest_divisor(-(-length // vector), most // vector)
    if is_open(blocks.length(summed[-1])):
        vector = width = lanes
    if width == 1:
        return None
    loops = sch.get_loops(block)
    kept = len(loops) - len(summed)
    partial = sch.rfactor(sch.split(loops[-1], [None, width])[1], kept)
    *outer, lane = sch.get_loops(partial)
    rows, depth = outer[:kept], outer[kept:]
    if rows:
        # Not the partial sums into the total's loops: TVM would drop the condition that ends their row.
        sch.reverse_compute_at(block, rows[-1], preserve_unit_loops=True)
        blocks.share_among_threads(sch, rows, blocks.size(node.iter_vars))
    for output in range(len(node.writes)):
        sch.set_scope(partial, output, "local")
    blocks.vectorize(sch, lane, vector)
    sch.decompose_reduction(partial, depth[0])
    return "vector sum"
