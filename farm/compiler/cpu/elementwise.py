"""The rule for blocks without a sum: threads on the outer axes, vectors on the last."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tvm import ir, s_tir, tirx

from farm.compiler.cpu import blocks
from farm.compiler.cpu.blocks import Block, Loop
from farm.compiler.cpu.machine import Machine, largest_divisor
from farm.compiler.inspection import find, operator_name
from farm.compiler.sizes import is_open

INTERLEAVED = "farm.interleaved"
"""The annotation on a block whose last axis is too short for vectors. LLVM makes them of the one before."""

# A longer last axis is shared among the threads too.
_LONGEST_RUN = 1024
# A transpose takes this many neighbours from each cache line before it moves on.
_STRIP = 16
# In vectors. A shorter row would spend too much of its time in its scalar end.
_SHORTEST_WITH_TAIL = 4


def schedule(sch: s_tir.Schedule, block: Block, machine: Machine) -> str | None:
    node = sch.get(block)
    if blocks.is_reduction(node):
        return None
    loops = sch.get_loops(block)
    if INTERLEAVED in node.annotations:
        sch.unroll(loops[-1])
        blocks.share_among_threads(sch, loops[:-2], blocks.size(node.iter_vars))
        return "interleave"
    while loops and blocks.extent(sch, loops[-1]) == 1:
        loops.pop()
    if not loops:
        return "elementwise"
    length, lanes = blocks.extent(sch, loops[-1]), machine.lanes(blocks.dtype(node))
    width = (
        lanes
        if is_open(length) or length % lanes == 0 or length > _SHORTEST_WITH_TAIL * lanes
        else largest_divisor(length, 2 * lanes)
    )
    width = _unbranching(node, len(loops) - 1, width)
    crossing = _crossing_loop(sch, node, loops)
    run = loops.pop()
    # Where no useful width divides the axis, LLVM's own vectoriser does better: it adds a remainder loop.
    if blocks.can_vectorize(node) and width >= min(lanes, 4):
        run, vector = sch.split(run, [None, width])
        sch.vectorize(vector)
    else:
        width = 1
    if not is_open(length) and length > _LONGEST_RUN:
        outer, run = sch.split(run, [None, largest_divisor(-(-length // width), _LONGEST_RUN // width)])
        loops.append(outer)
    if crossing is not None and not is_open(blocks.extent(sch, loops[crossing])):
        strip = largest_divisor(blocks.extent(sch, loops[crossing]), _STRIP)
        loops[crossing], inner = sch.split(loops[crossing], [None, strip])
        sch.reorder(*loops[crossing:], inner, run)
    if loops:
        blocks.share_among_threads(sch, loops, blocks.size(node.iter_vars))
    return "elementwise"


def _unbranching(block: s_tir.SBlock, axis: int, width: int) -> int:
    """The widest vector whose lanes all take the same branches, as within one part of a concatenation."""
    if axis >= len(block.iter_vars):
        return width
    last = block.iter_vars[axis]
    branches = [call for call in find(block.body, ir.Call) if operator_name(call) == "prim.if_then_else"]
    conditions = [call.args[0] for call in branches if blocks.uses(call.args[0], last)]
    if is_open(blocks.length(last)) and conditions:
        return 1
    edges = [int(number) for condition in conditions for number in find(condition, tirx.IntImm)]
    return math.gcd(width, *edges) if conditions else width


def _crossing_loop(sch: s_tir.Schedule, block: s_tir.SBlock, loops: Sequence[Loop]) -> int | None:
    """In a transpose, the outer loop that walks along the operand's memory."""
    largest = max(blocks.operands(block), key=lambda load: blocks.elements(load.source), default=None)
    if largest is None or len(block.iter_vars) < len(loops):
        return None
    # The loop next to the last already follows on from it.
    long = [place for place, loop in enumerate(loops[:-1]) if blocks.extent(sch, loop) != 1]
    return next((place for place in long[:-1] if blocks.is_contiguous(largest, block.iter_vars[place])), None)
