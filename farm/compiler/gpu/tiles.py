"""Chooses how a matrix product is cut into blocks, from a rough count of a multiprocessor's cycles.

The constants are orders of magnitude from NVIDIA's programming guide, not measurements.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

WARP = 32
FRAGMENT = 16
"""Tensor cores multiply squares of this size."""
PADDING_BYTES = 16
"""Added to a row in shared memory, so that a column is spread over the banks."""
MULTIPLY_ADDS_PER_LOAD = 8

_SIDES = (16, 32, 64, 128)
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_THREAD_TILES = ((2, 4), (4, 4), (8, 4), (8, 8))
_WARP_TILES = ((16, 16), (16, 32), (32, 16), (32, 32), (64, 32))
_MOST_THREADS = 256
_MOST_STAGED = 16
"""Registers of a thread that hold one operand on its way to shared memory."""

_SCHEDULERS = 4
_UNHIDDEN_WARPS = 0.5
"""A scheduler with few warps waits on shared memory."""
_RESIDENT_THREADS = 512
_LOAD_LATENCY = 500
_BYTES_PER_CYCLE = 24
_LAUNCH_CYCLES = 4000
_CYCLES_PER_STAGED_VECTOR = 16
_CYCLES_PER_FRAGMENT_PRODUCT = 24
_CYCLES_PER_FRAGMENT_LOAD = 16


@dataclass(frozen=True)
class Shape:
    batch: int
    rows: int
    columns: int
    depth: int


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    depth: int
    """How many terms of each sum a block adds in one step."""
    part: tuple[int, int]
    """The rows and columns of one thread, or of one warp on tensor cores."""
    tensor_cores: bool
    splits: int = 1
    """Into how many blocks each sum is cut. A second launch adds them up."""

    @property
    def threads(self) -> int:
        return self.rows // self.part[0] * (self.columns // self.part[1]) * (WARP if self.tensor_cores else 1)

    @property
    def item_bytes(self) -> int:
        return 2 if self.tensor_cores else 4

    @property
    def shared_bytes(self) -> int:
        """At most."""
        padding = PADDING_BYTES // self.item_bytes
        staged = sum(
            side * self.depth + padding * (max(side, self.depth) if self.tensor_cores else self.depth)
            for side in (self.rows, self.columns)
        )
        totals = self.threads // WARP * FRAGMENT * (4 * FRAGMENT + PADDING_BYTES) if self.tensor_cores else 0
        return 2 * staged * self.item_bytes + totals

    def grid(self, shape: Shape) -> tuple[int, int, int, int]:
        return shape.batch, self.splits, _ceil(shape.rows, self.rows), _ceil(shape.columns, self.columns)

    def blocks(self, shape: Shape) -> int:
        batch, splits, down, across = self.grid(shape)
        return batch * splits * down * across

    def steps(self, shape: Shape) -> int:
        return _ceil(shape.depth, self.depth * self.splits)


def choose(
    shape: Shape, tensor_cores: bool, multiprocessors: int, threads: int, shared_bytes: int, other_loads: int
) -> Tiling | None:
    """The quickest of those that fill the GPU and reuse what they load, as far as the shape allows.

    `other_loads` is how many values the operators after the product load for each of its results.
    """

    def rank(tiling: Tiling) -> tuple[bool, bool, float]:
        return (
            _loads_per_multiply_add(shape, tiling, other_loads) > 1 / MULTIPLY_ADDS_PER_LOAD,
            tiling.blocks(shape) < multiprocessors,
            _cycles(shape, tiling, multiprocessors),
        )

    fitting = [
        tiling
        for tiling in _candidates(tensor_cores)
        if tiling.threads <= threads
        and tiling.shared_bytes <= shared_bytes
        and (tiling.splits - 1) * tiling.steps(shape) * tiling.depth < shape.depth  # No block is empty.
    ]
    return min(fitting, key=rank, default=None)


def _candidates(tensor_cores: bool) -> Iterator[Tiling]:
    parts, depths = (_WARP_TILES, (16, 32)) if tensor_cores else (_THREAD_TILES, (8, 16, 32))
    for rows, columns, depth, part in itertools.product(_SIDES, _SIDES, depths, parts):
        if part[0] > rows or part[1] > columns:
            continue
        whole = Tiling(rows, columns, depth, part, tensor_cores)
        registers = max(rows, columns) * depth * whole.item_bytes / 4 / whole.threads
        if WARP <= whole.threads <= _MOST_THREADS and registers <= _MOST_STAGED:
            yield from (Tiling(rows, columns, depth, part, tensor_cores, splits) for splits in _SPLITS)


def _loads_per_multiply_add(shape: Shape, tiling: Tiling, other_loads: int) -> float:
    """At most: the zeros past a factor's edges count too."""
    factors = (tiling.rows + tiling.columns) * tiling.depth * tiling.steps(shape)
    results = shape.batch * shape.rows * shape.columns
    if tiling.splits == 1:
        loads = tiling.blocks(shape) * (factors + other_loads * tiling.rows * tiling.columns)
    else:
        loads = tiling.blocks(shape) * factors + results * (tiling.splits + other_loads)
    return loads / (results * shape.depth)


def _cycles(shape: Shape, tiling: Tiling, multiprocessors: int) -> float:
    blocks = _ceil(tiling.blocks(shape), multiprocessors)
    staged_bytes = (tiling.rows + tiling.columns) * tiling.depth * tiling.item_bytes
    warp = _warp_cycles(tiling) + _CYCLES_PER_STAGED_VECTOR * max(2, staged_bytes / 16 / tiling.threads)
    step = max(
        warp * (_ceil(blocks * tiling.threads // WARP, _SCHEDULERS) + _UNHIDDEN_WARPS),
        blocks * staged_bytes / _BYTES_PER_CYCLE,
    )
    waves = _ceil(blocks * tiling.threads, _RESIDENT_THREADS)
    stores = blocks * tiling.rows * tiling.columns * 4 / _BYTES_PER_CYCLE
    # The first step's loads hide behind nothing.
    cycles = tiling.steps(shape) * max(step, waves * _LOAD_LATENCY) + waves * _LOAD_LATENCY + stores
    return cycles if tiling.splits == 1 else cycles + _LAUNCH_CYCLES + stores


def _warp_cycles(tiling: Tiling) -> float:
    """Of one step's multiplying."""
    rows, columns = tiling.part
    if not tiling.tensor_cores:
        # Shared memory serves all the schedulers, about one value a thread in each cycle.
        return tiling.depth * max(rows * columns + (rows + columns) / 4, _SCHEDULERS * (rows + columns))
    rows, columns = rows // FRAGMENT, columns // FRAGMENT
    each = rows * columns * _CYCLES_PER_FRAGMENT_PRODUCT + (rows + columns) * _CYCLES_PER_FRAGMENT_LOAD
    return tiling.depth // FRAGMENT * each


def _ceil(number: int, divisor: int) -> int:
    return -(-number // divisor)
