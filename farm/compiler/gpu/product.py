"""Any sum of products as a tiled matrix product: matmuls, batches of them, and convolutions in any layout.

Axes that only one factor has are the rows or the columns, and those of both are the batch. A block stages a
slice of each factor in shared memory, and loads the next slice while it multiplies this one.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from tvm import ir, tirx

from farm.compiler import inspection
from farm.compiler import statements as s
from farm.compiler.gpu import barriers, multiply, sums, tiles
from farm.compiler.gpu.limits import WorkGroup
from farm.compiler.gpu.multiply import LANES, Staged
from farm.compiler.gpu.sums import Axes, Place, Sum
from farm.compiler.gpu.tiles import Shape, Tiling
from farm.compiler.statements import Expr

# With fewer rows or columns, too little of what is loaded is used again.
_NARROWEST = 4
_VECTOR_BYTES = 16
_ADDING_THREADS = 64


@dataclass(frozen=True)
class _Factor:
    value: ir.Expr
    axes: Axes


@dataclass(frozen=True)
class _Product:
    whole: Sum
    batch: Axes
    left: _Factor
    right: _Factor

    @property
    def shape(self) -> Shape:
        return Shape(self.batch.size, self.left.axes.size, self.right.axes.size, self.whole.reduced.size)


def schedule(
    whole: Sum, limit: WorkGroup, multiprocessors: int, has_tensor_cores: bool
) -> tuple[tirx.Stmt, str] | None:
    """The function's new body, and the rule's name."""
    if whole.factors is None or whole.dtype not in ("float32", "int32"):
        return None
    halves = [_as_float16(factor) for factor in whole.factors]
    tensor_cores = has_tensor_cores and all(half is not None for half in halves)
    product = _as_product(whole, *(halves if tensor_cores else whole.factors))
    if min(product.shape.rows, product.shape.columns) < _NARROWEST:
        return None
    other_loads = len(inspection.find(whole.result, ir.TensorLoad))
    tiling = tiles.choose(
        product.shape, tensor_cores, multiprocessors, limit.threads, limit.shared_bytes, other_loads
    )
    if tiling is None:
        return None
    body = (
        _multiply(product, tiling, functools.partial(_finish, product))
        if tiling.splits == 1
        else _split(product, tiling)
    )
    return body, "gpu-tensor-cores" if tensor_cores else "gpu-dot-product" if whole.in_words else "gpu-matmul"


def _as_float16(factor: ir.Expr) -> ir.Expr | None:
    """The factor before it was widened."""
    if isinstance(factor, tirx.Cast) and str(factor.value.ty.dtype) == "float16":
        return factor.value
    return None


def _as_product(whole: Sum, first: ir.Expr, second: ir.Expr) -> _Product:
    def axes(in_first: bool, in_second: bool) -> dict[ir.Var, int]:
        return {
            variable: extent
            for variable, extent in whole.spatial.extents.items()
            if (sums.uses(first, variable), sums.uses(second, variable)) == (in_first, in_second)
        }

    left, right = _Factor(first, Axes(axes(True, False))), _Factor(second, Axes(axes(False, True)))
    if whole.spatial.last in left.axes.extents:  # Neighbouring threads must write neighbouring results.
        left, right = right, left
    return _Product(whole, Axes(axes(True, True) | axes(False, False)), left, right)


Write = Callable[[Expr, Expr, Expr, Expr, Callable[[Expr], Expr]], tirx.Stmt]
"""Takes a split, a batch, a row and a run of LANES columns, and the total for each lane."""


def _finish(
    product: _Product, _: Expr, batch: Expr, row: Expr, run: Expr, total: Callable[[Expr], Expr]
) -> tirx.Stmt:
    whole, columns = product.whole, product.right.axes
    place = product.batch.at(batch) | product.left.axes.at(row)

    def finish(lane: Expr) -> tirx.Stmt:
        store = whole.finish(place | columns.at(run, LANES, lane), total(lane))
        return store if columns.divides(LANES) else s.when([run * LANES + lane < columns.size], store)

    written = tirx.BufferLoad(whole.result.buffer, whole.result.indices)
    as_vector = columns.divides(LANES) and sums.suits_vectors([whole.result.value, written], columns.last)
    return s.lanes(LANES, finish, as_vector)


def _split(product: _Product, tiling: Tiling) -> tirx.Stmt:
    """A second launch adds up the parts in a fixed order, so the result is the same in every call."""
    shape = product.shape
    runs = [shape.batch, shape.rows, math.ceil(shape.columns / LANES)]
    parts = s.buffer("parts", [tiling.splits, *runs, LANES], product.whole.dtype, "global")

    def keep(split: Expr, batch: Expr, row: Expr, run: Expr, total: Callable[[Expr], Expr]) -> tirx.Stmt:
        return s.lanes(LANES, lambda lane: s.store(parts, [split, batch, row, run, lane], total(lane)))

    def add_up(block: Expr, thread: Expr) -> tirx.Stmt:
        number = block * threads + thread
        batch, row, run = s.unravel(number, runs)
        total = s.buffer("total", [LANES], product.whole.dtype, "local")

        def add(split: Expr) -> tirx.Stmt:
            return s.lanes(LANES, lambda i: s.store(total, [i], total[i] + parts[split, batch, row, run, i]))

        work = s.together(
            s.lanes(LANES, lambda i: s.store(total, [i], tirx.const(0, product.whole.dtype))),
            s.loop(tiling.splits, add),
            _finish(product, 0, batch, row, run, lambda i: total[i]),
        )
        return s.together(total, s.when([number < math.prod(runs)], work))

    threads = min(_ADDING_THREADS, tiling.threads)
    adding = s.launch(math.ceil(math.prod(runs) / threads), threads, add_up)
    return s.together(parts, _multiply(product, tiling, keep), adding)


def _multiply(product: _Product, tiling: Tiling, write: Write) -> tirx.Stmt:
    shape, steps = product.shape, tiling.steps(product.shape)

    def kernel(block: Expr, thread: Expr) -> tirx.Stmt:
        batch, split, down, across = s.unravel(block, tiling.grid(shape))
        place = product.batch.at(batch)
        left = _Staging("left", product, product.left, tiling, tiling.rows, place, down, thread)
        right = _Staging("right", product, product.right, tiling, tiling.columns, place, across, thread)
        given = (tiling, left.staged, right.staged, thread)
        totals = (
            multiply.OnTensorCores(*given)
            if tiling.tensor_cores
            else multiply.InRegisters(*given, product.whole.in_words)
        )

        def fetch(step: Expr) -> tirx.Stmt:
            return s.together(left.fetch(split * steps + step), right.fetch(split * steps + step))

        def put(half: Expr) -> tirx.Stmt:
            return s.together(left.put(half), right.put(half), barriers.barrier())

        def step(number: Expr) -> tirx.Stmt:
            return s.together(fetch(number + 1), totals.add(number % 2), put((number + 1) % 2))

        def write_inside(row: Expr, run: Expr, total: Callable[[Expr], Expr]) -> tirx.Stmt:
            row, run = down * tiling.rows + row, across * (tiling.columns // LANES) + run
            inside = [row < shape.rows, run < math.ceil(shape.columns / LANES)]
            return s.when(inside, write(split, batch, row, run, total))

        return s.together(
            *left.buffers,
            *right.buffers,
            *totals.buffers,
            totals.clear(),
            fetch(0),
            put(0),
            s.loop(steps - 1, step),
            totals.add((steps - 1) % 2),
            totals.write(write_inside),
        )

    return s.launch(tiling.blocks(shape), tiling.threads, kernel)


class _Staging:
    """Takes a block's slice of one factor through registers into shared memory, with zeros past its edges."""

    def __init__(
        self,
        name: str,
        product: _Product,
        factor: _Factor,
        tiling: Tiling,
        side: int,
        batch: Place,
        tile: Expr,
        thread: Expr,
    ) -> None:
        self._factor, self._depth = factor, product.whole.reduced
        self._tiling, self._side, self._batch, self._tile, self._thread = tiling, side, batch, tile, thread
        self._dtype = str(factor.value.ty.dtype)
        # Neighbouring threads load neighbouring values.
        self._along_depth = not sums.runs_along(factor.value, factor.axes.last)
        fastest = self._depth if self._along_depth else factor.axes
        widths = (
            [_VECTOR_BYTES // tiling.item_bytes, LANES]
            if sums.suits_vectors(factor.value, fastest.last)
            else []
        )
        self._lanes = next((width for width in widths if fastest.divides(width)), 1)
        self._turns = math.ceil(side * tiling.depth / self._lanes / tiling.threads)
        self._held = s.buffer(f"{name}_held", [self._turns, self._lanes], self._dtype, "local")
        # Tensor cores read either layout. Threads read runs of rows or columns.
        depth_last = tiling.tensor_cores and self._along_depth
        outer, inner = (side, tiling.depth) if depth_last else (tiling.depth, side)
        padded = inner + tiles.PADDING_BYTES // tiling.item_bytes
        self.staged = Staged(s.buffer(name, [2 * outer * padded], self._dtype, "shared"), depth_last, padded)
        self.buffers = (self.staged.buffer, self._held)

    def fetch(self, step: Expr) -> tirx.Stmt:
        side_lanes, depth_lanes = (1, self._lanes) if self._along_depth else (self._lanes, 1)

        def load(turn: Expr, across: Expr, deep: Expr, lane: Expr) -> tirx.Stmt:
            across = self._tile * (self._side // side_lanes) + across
            deep = step * (self._tiling.depth // depth_lanes) + deep
            place = self._batch | self._factor.axes.at(across, side_lanes, 0 if self._along_depth else lane)
            place |= self._depth.at(deep, depth_lanes, lane if self._along_depth else 0)
            inside = tirx.all(
                across < self._factor.axes.size // side_lanes, deep < self._depth.size // depth_lanes
            )
            value = tirx.if_then_else(
                inside, s.substitute(self._factor.value, place), tirx.const(0, self._dtype)
            )
            return s.store(self._held, [turn, lane], value)

        return self._each(load, as_vector=True)

    def put(self, half: Expr) -> tirx.Stmt:
        def copy(turn: Expr, across: Expr, deep: Expr, lane: Expr) -> tirx.Stmt:
            if self._along_depth:
                deep = deep * self._lanes + lane
            else:
                across = across * self._lanes + lane
            return s.store(
                self.staged.buffer, [self.staged.place(half, across, deep)], self._held[turn, lane]
            )

        return self._each(copy, as_vector=self._along_depth == self.staged.depth_last)

    def _each(self, move: Callable[[Expr, Expr, Expr, Expr], tirx.Stmt], as_vector: bool) -> tirx.Stmt:
        """Over this thread's runs. A run's place counts runs along the axis that it lies on."""
        depth = self._tiling.depth
        runs = [self._side, depth // self._lanes] if self._along_depth else [depth, self._side // self._lanes]

        def one(turn: Expr) -> tirx.Stmt:
            number = turn * self._tiling.threads + self._thread
            slow, fast = s.unravel(number, runs)
            across, deep = (slow, fast) if self._along_depth else (fast, slow)
            moved = s.lanes(self._lanes, lambda lane: move(turn, across, deep, lane), as_vector)
            return s.when([number < math.prod(runs)], moved)

        return s.unrolled(self._turns, one)
