"""How a block multiplies what it has staged: in its threads' registers, or on tensor cores."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from farm.compiler import statements as s
from farm.compiler.gpu.barriers import barrier
from farm.compiler.gpu.tiles import FRAGMENT, PADDING_BYTES, WARP, Tiling
from farm.compiler.quantized import words
from farm.compiler.statements import Expr

LANES = 4
"""Totals are handed over in runs of this many columns."""

Write = Callable[[Expr, Expr, Callable[[Expr], Expr]], tirx.Stmt]
"""Takes a row of the block, a run of its columns, and the total for each lane."""

_READS = 1
_LEAVING_STRIDE = FRAGMENT + PADDING_BYTES // 4
_SQUARE = (FRAGMENT, FRAGMENT, FRAGMENT)


@dataclass(frozen=True)
class Staged:
    """A factor's slice in shared memory. It has two halves: one is read while the other is filled."""

    buffer: tirx.Buffer
    """Flat, since TVM would cut the padding out of rows."""
    depth_last: bool
    stride: int

    def place(self, half: Expr, across: Expr, deep: Expr) -> Expr:
        outer, inner = (across, deep) if self.depth_last else (deep, across)
        return s.index(half * (int(self.buffer.shape[0]) // 2) + outer * self.stride + inner)


class InRegisters:
    """A thread's runs of rows and columns are spread over the block, so that a warp reads adjacent runs."""

    def __init__(self, tiling: Tiling, left: Staged, right: Staged, thread: Expr, in_words: bool) -> None:
        self._tiling, self._staged, self._in_words = tiling, (left, right), in_words
        self._dtype = str(left.buffer.dtype)
        self._counts = (tiling.rows // tiling.part[0], tiling.columns // tiling.part[1])
        self._places = s.unravel(thread, self._counts)
        self._totals = s.buffer("totals", tiling.part, self._dtype, "local")
        self._values = [
            s.buffer(name, [size], self._dtype, "local") for name, size in zip("ab", tiling.part, strict=True)
        ]
        self.buffers = (self._totals, *self._values)

    def clear(self) -> tirx.Stmt:
        return self._update(lambda row, column: tirx.const(0, self._dtype))

    def add(self, half: Expr) -> tirx.Stmt:
        a, b = self._values

        def added(row: Expr, column: Expr) -> Expr:
            total = self._totals[row, column]
            return words.dot(a[row], b[column], total) if self._in_words else total + a[row] * b[column]

        def one(deep: Expr) -> tirx.Stmt:
            return s.together(
                self._read(0, half, deep),
                self._read(1, half, deep),
                self._update(added),
            )

        return s.unrolled(self._tiling.depth, one)

    def write(self, write: Write) -> tirx.Stmt:
        rows, columns = self._tiling.part
        lanes = min(rows, LANES)

        def one(row: Expr, run: Expr) -> tirx.Stmt:
            place = self._run(0, row // lanes) * lanes + row % lanes
            return write(place, self._run(1, run), lambda lane: self._totals[row, run * LANES + lane])

        return s.unrolled(rows, lambda row: s.unrolled(columns // LANES, lambda run: one(row, run)))

    def _run(self, side: int, own: Expr) -> Expr:
        return own * self._counts[side] + self._places[side]

    def _read(self, side: int, half: Expr, deep: Expr) -> tirx.Stmt:
        size, staged = self._tiling.part[side], self._staged[side]
        lanes = min(size, LANES)

        def one(run: Expr, lane: Expr) -> tirx.Stmt:
            value = staged.buffer[staged.place(half, self._run(side, run) * lanes + lane, deep)]
            return s.store(self._values[side], [run * lanes + lane], value)

        return s.unrolled(size // lanes, lambda run: s.lanes(lanes, lambda lane: one(run, lane)))

    def _update(self, value: Callable[[Expr, Expr], Expr]) -> tirx.Stmt:
        rows, columns = self._tiling.part
        return s.unrolled(
            rows, lambda i: s.unrolled(columns, lambda j: s.store(self._totals, [i, j], value(i, j)))
        )


class OnTensorCores:
    """Which thread holds which total of a fragment is not defined, so they leave through shared memory."""

    def __init__(self, tiling: Tiling, left: Staged, right: Staged, thread: Expr) -> None:
        self._tiling, self._staged = tiling, (left, right)
        self._warp, self._member = thread // WARP, thread % WARP
        self._counts = [size // FRAGMENT for size in tiling.part]
        self._places = s.unravel(
            self._warp, (tiling.rows // tiling.part[0], tiling.columns // tiling.part[1])
        )
        square = [FRAGMENT, FRAGMENT]
        self._totals = s.buffer("totals", [*self._counts, *square], "float32", "wmma.accumulator")
        self._values = [
            s.buffer(name, [count, *square], "float16", f"wmma.matrix_{name}")
            for name, count in zip("ab", self._counts, strict=True)
        ]
        padded = [tiling.threads // WARP * FRAGMENT * _LEAVING_STRIDE]
        self._leaving = s.buffer("leaving", padded, "float32", "shared")
        self.buffers = (self._totals, *self._values, self._leaving)

    def clear(self) -> tirx.Stmt:
        zero = tirx.const(0, "float32")
        return self._each(
            lambda _, __, number: tirx.Evaluate(
                tirx.tvm_fill_fragment(self._totals.data, *_SQUARE, number, zero)
            )
        )

    def add(self, half: Expr) -> tirx.Stmt:
        totals, a, b = (each.data for each in (self._totals, *self._values))

        def multiply(row: Expr, column: Expr, number: Expr) -> tirx.Stmt:
            return tirx.Evaluate(tirx.tvm_mma_sync(totals, number, a, row, b, column, totals, number))

        def one(deep: Expr) -> tirx.Stmt:
            return s.together(self._read(0, half, deep), self._read(1, half, deep), self._each(multiply))

        return s.unrolled(self._tiling.depth // FRAGMENT, one)

    def write(self, write: Write) -> tirx.Stmt:
        runs, corner = FRAGMENT // LANES, self._warp * (FRAGMENT * _LEAVING_STRIDE)

        def one(down: Expr, across: Expr, number: Expr) -> tirx.Stmt:
            def hand_over(turn: Expr) -> tirx.Stmt:
                row, run = s.unravel(turn * WARP + self._member, [FRAGMENT, runs])
                return write(
                    self._fragment(0, down) * FRAGMENT + row,
                    self._fragment(1, across) * runs + run,
                    lambda lane: self._leaving[corner + row * _LEAVING_STRIDE + run * LANES + lane],
                )

            where = tirx.address_of(self._leaving[corner]), _LEAVING_STRIDE
            stored = tirx.tvm_store_matrix_sync(self._totals.data, *_SQUARE, number, *where, "row_major")
            handed = s.unrolled(FRAGMENT * runs // WARP, hand_over)
            # The first barrier also lets TVM put `leaving` where the factors were.
            return s.together(barrier(), tirx.Evaluate(stored), barrier(), handed)

        return self._each(one)

    def _fragment(self, side: int, own: Expr) -> Expr:
        return self._places[side] * self._counts[side] + own

    def _read(self, side: int, half: Expr, deep: Expr) -> tirx.Stmt:
        staged = self._staged[side]
        layout = "row_major" if staged.depth_last == (side == 0) else "col_major"

        def one(own: Expr) -> tirx.Stmt:
            corner = staged.place(half, self._fragment(side, own) * FRAGMENT, deep * FRAGMENT)
            # With a plain address, TVM would take the load for dead code.
            kind, extent = tirx.type_annotation("float16"), s.index(FRAGMENT * staged.stride)
            where = tirx.tvm_access_ptr(kind, staged.buffer.data, corner, extent, _READS), staged.stride
            return tirx.Evaluate(
                tirx.tvm_load_matrix_sync(self._values[side].data, *_SQUARE, own, *where, layout)
            )

        return s.unrolled(self._counts[side], one)

    def _each(self, body: Callable[[Expr, Expr, Expr], tirx.Stmt]) -> tirx.Stmt:
        rows, columns = self._counts
        return s.unrolled(rows, lambda i: s.unrolled(columns, lambda j: body(i, j, i * columns + j)))
