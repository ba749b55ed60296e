"""Where a series of timings moved to another level, as against scattering around one."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Sequence

LEAST_STEP = 0.03
_STANDARD_ERRORS = 4
_LEAST_SCATTER, _ASSUMED_SCATTER = 0.005, 0.02
_FEWEST_FOR_SCATTER = 5
_MEDIAN_CHANGE_TO_DEVIATION = 1.048
"""For normal scatter, from the size of the changes between neighbours, which a few steps do not move."""


def find_steps(seconds: Sequence[float], least_scatter: float = 0.0) -> dict[int, float]:
    """By the index of each first timing at a new level: that level divided by the one before."""
    logs = [math.log(value) for value in seconds]
    changes = [abs(b - a) for a, b in itertools.pairwise(logs)]
    enough = len(logs) >= _FEWEST_FOR_SCATTER
    scatter = _MEDIAN_CHANGE_TO_DEVIATION * statistics.median(changes) if enough else _ASSUMED_SCATTER
    # One timing that both of its neighbours contradict is no level.
    logs[1:-1] = [statistics.median(logs[index - 1 : index + 2]) for index in range(1, len(logs) - 1)]
    bounds = [0, *_splits(logs, 0, len(logs), max(scatter, least_scatter, _LEAST_SCATTER)), len(logs)]
    levels = [statistics.median(logs[start:end]) for start, end in itertools.pairwise(bounds) if end]
    steps = zip(bounds[1:], itertools.pairwise(levels), strict=False)
    return {index: math.exp(b - a) for index, (a, b) in steps if abs(b - a) >= LEAST_STEP}


def _splits(logs: Sequence[float], start: int, end: int, scatter: float) -> list[int]:
    """At the place where the two sides differ most surely, and then within each side."""
    sums = [0.0, *itertools.accumulate(logs[start:end])]
    count = end - start

    def sureness(size: int) -> float:
        change = (sums[-1] - sums[size]) / (count - size) - sums[size] / size
        return abs(change) / (scatter * math.sqrt(1 / size + 1 / (count - size)))

    size = max(range(1, count), key=sureness, default=0)
    if not size or sureness(size) < _STANDARD_ERRORS:
        return []
    return [
        *_splits(logs, start, start + size, scatter),
        start + size,
        *_splits(logs, start + size, end, scatter),
    ]
