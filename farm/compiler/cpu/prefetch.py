"""Fetches a product's next panels from memory while the present ones are in use.

A network's weights are too large for the caches. Without this, the first tile of each panel waits for
memory and the others leave memory idle.
"""

from __future__ import annotations

from tvm import tirx

from farm.compiler.statements import Expr

_LINE_BYTES = 64
_READ, _INTO_SECOND_LEVEL, _DATA = 0, 2, 1


def hints(
    panels: tirx.Buffer, group_bytes: int, users: int, tile: Expr, steps: int, step: Expr
) -> list[tirx.Stmt]:
    """Each of the `users` tiles of one group fetches its share of the next, spread evenly over its steps.

    A prefetch never faults, so the last group may reach past the end.
    """
    stride = -(-group_bytes // (users * steps))
    offset = (tile + users) * group_bytes // users + step * stride
    start = tirx.address_of(panels[tuple(0 for _ in panels.shape)])
    addresses = [tirx.handle_add_byte_offset(start, offset + line) for line in range(0, stride, _LINE_BYTES)]
    return [
        tirx.Evaluate(tirx.call_intrin("void", "tirx.prefetch", address, _READ, _INTO_SECOND_LEVEL, _DATA))
        for address in addresses
    ]
