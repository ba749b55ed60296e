"""Fetches a product's next panels from memory while the present ones are in use.

A network's weights are too large for the caches. Without this, the first tile of each panel waits for
memory and the others leave memory idle.
"""

from __future__ import annotations

import math

import tvm
from tvm import tirx

from farm.compiler.sizes import Size, is_open, usual
from farm.compiler.statements import Expr, index

_LINE_BYTES = 64
_READ, _INTO_SECOND_LEVEL, _DATA = 0, 2, 1


def hints(
    panels: tirx.Buffer, group_bytes: int, users: Size, tile: Expr, steps: int, step: Expr
) -> list[tirx.Stmt]:
    """Have each of a group's `users` tiles fetch its share of the next group, spread evenly over its steps.

    Every address lies inside `panels`. A prefetch never faults, but one into an unmapped page walks the page
    tables each time, which in a virtual machine made a product seven times slower.
    """

    def stride_for(sharing: Expr) -> Expr:
        return (group_bytes - 1) // (sharing * steps) + 1

    stride = stride_for(index(users) if is_open(users) else users)
    lines = range(0, stride_for(usual(users)), _LINE_BYTES)
    size = math.prod(map(int, panels.shape)) * tvm.DataType(str(panels.dtype)).itemsize
    last_share = size - 1 - (steps - 1) * stride - lines[-1]
    if size <= (steps - 1) * stride_for(1 if is_open(users) else users) + lines[-1]:
        return []
    # Only the share's start is limited. It is the same in every step, so the loop gains no instruction.
    share = tirx.min((tile + users) * group_bytes // users, last_share)
    start = tirx.address_of(panels[tuple(0 for _ in panels.shape)])
    addresses = [tirx.handle_add_byte_offset(start, share + step * stride + line) for line in lines]
    return [
        tirx.Evaluate(tirx.call_intrin("void", "tirx.prefetch", address, _READ, _INTO_SECOND_LEVEL, _DATA))
        for address in addresses
    ]
