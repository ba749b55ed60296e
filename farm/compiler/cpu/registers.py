"""The statements that sum one tile in vector registers, and those that walk along a row in vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tvm import tirx

from farm.compiler import statements as s
from farm.compiler.cpu.machine import Tile
from farm.compiler.statements import Expr

_LONGEST_UNROLLED_SUM = 7


def summed(
    result: tirx.Buffer,
    corner: tuple[Expr, Expr],
    tile: Tile,
    lanes: int,
    depth: Sequence[int],
    start: Callable[[Expr, Expr], Expr],
    update: Callable[[Expr, Expr, Expr, Sequence[Expr]], Expr],
    each_step: Callable[[Expr], Sequence[tirx.Stmt]] = lambda step: (),
) -> tirx.Stmt:
    """Leaves the sums in `result`, from `corner` on.

    `start` gets a row and a column of the tile, and `update` also the sum so far and the place in the sum.
    `each_step` gives further statements for the innermost loop that is not unrolled, by its round.
    """
    totals = s.buffer("totals", [tile.rows, tile.columns], str(result.dtype), "local")
    lanes = min(lanes, tile.columns)
    rolled = rolled_loops(depth)

    def everywhere(body: Callable[[Expr, Expr], tirx.Stmt]) -> tirx.Stmt:
        def row(r: Expr) -> tirx.Stmt:
            return s.unrolled(
                tile.columns // lanes, lambda v: s.lanes(lanes, lambda i: body(r, v * lanes + i))
            )

        return s.unrolled(tile.rows, row)

    def terms(at: Sequence[Expr]) -> tirx.Stmt:
        if len(at) == len(depth):
            inner = everywhere(lambda r, c: s.store(totals, [r, c], update(r, c, totals[r, c], at)))
        else:
            inner = (s.loop if len(at) < len(rolled) else s.unrolled)(
                depth[len(at)], lambda k: terms([*at, k])
            )
        return s.together(*each_step(s.ravel(at, rolled)), inner) if len(at) == len(rolled) else inner

    return s.together(
        totals,
        everywhere(lambda r, c: s.store(totals, [r, c], start(r, c))),
        terms([]),
        everywhere(lambda r, c: s.store(result, [corner[0] + r, corner[1] + c], totals[r, c])),
    )


def rolled_loops(depth: Sequence[int]) -> Sequence[int]:
    return depth[:-1] if depth[-1] <= _LONGEST_UNROLLED_SUM else depth


def along(length: int, lanes: int, body: Callable[[Expr, Expr], tirx.Stmt]) -> tirx.Stmt:
    """Whole vectors and then one shorter one. `body` gets the place and the lane."""
    whole, rest = divmod(length, lanes)
    parts = [s.loop(whole, lambda v: s.lanes(lanes, lambda i: body(v * lanes + i, i)))] if whole else []
    return s.together(*parts, *([s.lanes(rest, lambda i: body(whole * lanes + i, i))] if rest else []))


def panel(
    number: Expr, columns: int, length: int, lanes: int, body: Callable[[Expr], tirx.Stmt]
) -> tirx.Stmt:
    """Along one of the panels that cover `length`. `body` gets the column within the panel."""
    whole, rest = divmod(length, columns)
    full, last = (along(n, min(lanes, columns), lambda c, _: body(c)) if n else None for n in (columns, rest))
    if whole and rest:
        return tirx.IfThenElse(number < whole, full, last)
    return last if rest else full
