"""Short sums, as in pooling and depthwise convolutions: a thread does whole windows, in registers."""

from __future__ import annotations

import math

from tvm import tirx

from farm.compiler import statements as s
from farm.compiler.gpu import sums
from farm.compiler.gpu.sums import Sum
from farm.compiler.statements import Expr

LARGEST = 128
"""Longer sums are better shared among threads, unless there are outputs enough to fill the GPU."""

_LANES = 4
_GROUPS = (256, 128, 64, 32)
_LONGEST_UNROLLED = 25
_THREADS_TO_FILL = 256


def schedule(whole: Sum, most_threads: int, multiprocessors: int) -> tuple[tirx.Stmt, str] | None:
    """The function's new body, and the rule's name."""
    spatial, reduced = whole.spatial, whole.reduced
    filling = multiprocessors * _THREADS_TO_FILL
    side_by_side = sums.runs_along(whole.update, spatial.last)
    if reduced.size > LARGEST and not (side_by_side and spatial.size >= filling):
        return None
    as_vectors = spatial.divides(_LANES) and sums.suits_vectors([whole.start, whole.update], spatial.last)
    lanes = _LANES if as_vectors and spatial.size // _LANES >= filling // _LANES else 1
    count = spatial.size // lanes
    group = min(
        most_threads, next((size for size in _GROUPS if count >= 2 * multiprocessors * size), _GROUPS[-1])
    )
    written = tirx.BufferLoad(whole.result.buffer, whole.result.indices)
    ends_as_vector = sums.suits_vectors([whole.result.value, written], spatial.last)

    def kernel(block: Expr, thread: Expr) -> tirx.Stmt:
        number = block * group + thread
        totals = s.buffer("totals", [lanes], whole.dtype, "local")

        def assign(value: Expr, place: sums.Place) -> tirx.Stmt:
            def one(lane: Expr) -> tirx.Stmt:
                here = place | spatial.at(number, lanes, lane) | {whole.total: totals[lane]}
                return s.store(totals, [lane], s.substitute(value, here))

            return s.lanes(lanes, one)

        def terms(place: sums.Place) -> tirx.Stmt:
            left = list(reduced.extents.items())[len(place) :]
            if not left:
                return assign(whole.update, place)
            repeat = s.unrolled if math.prod(extent for _, extent in left) <= _LONGEST_UNROLLED else s.loop
            return repeat(left[0][1], lambda term: terms(place | {left[0][0]: term}))

        ending = s.lanes(
            lanes, lambda i: whole.finish(spatial.at(number, lanes, i), totals[i]), ends_as_vector
        )
        work = s.together(assign(whole.start, {}), terms({}), ending)
        return s.together(totals, s.when([number < count], work))

    is_depthwise = whole.factors is not None and all(sums.uses(each, spatial.last) for each in whole.factors)
    return s.launch(
        math.ceil(count / group), group, kernel
    ), "gpu-depthwise" if is_depthwise else "gpu-window"
