"""A ratio of two times and its interval, from the logarithms of process medians.

Means are trimmed (Tukey and McLaughlin's interval for pairs, Yuen's otherwise), because on a shared
machine a few processes are far slower than the rest.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from farm.core.runs.measurements.intervals import Interval, deviation
from farm.results.analysis.series import Point

Estimate = tuple[float, Interval | None]

LEAST_ASSUMED_DRIFT, MOST_ASSUMED_DRIFT = 0.03, 0.2
LEAST_MEASURED_DRIFT = 0.005
FEWEST_STEPS_FOR_DRIFT = 5
_TRIMMED = 0.3
# Below this, trimming costs more in degrees of freedom than it saves.
_FEWEST_KEPT = 5
_USELESS_REACH = math.log(1e6)


@dataclass(frozen=True)
class Drift:
    """How much the ratio of two runs of the same thing varies, beyond what their processes show."""

    deviation: float
    source: Literal["given", "history", "assumed"]
    freedom: float = math.inf


@dataclass(frozen=True)
class _Mean:
    value: float
    variance: float
    freedom: float


def paired(steps: Sequence[float], miss: float) -> Estimate:
    """From the log ratios of two or more pairs of processes that ran back to back."""
    mean = _trimmed_mean(steps)
    return _estimate(mean.value, [mean], miss)


def unpaired(first: Sequence[float], second: Sequence[float], drift: Drift, miss: float) -> Estimate:
    if min(len(first), len(second)) < 2:
        return math.exp(statistics.median(second) - statistics.median(first)), None
    before, after = _trimmed_mean(first), _trimmed_mean(second)
    between = _Mean(0.0, drift.deviation**2, drift.freedom)
    return _estimate(after.value - before.value, [before, after, between], miss)


def assumed_drift(first: Sequence[float], second: Sequence[float]) -> Drift:
    """Without a history, take it that each run's level moves as much as its processes scatter."""
    # Untrimmed: a few slow processes show a state that the machine could stay in for a whole run.
    scatter = math.hypot(*(deviation(logs) for logs in (first, second) if len(logs) > 1))
    return Drift(min(max(scatter, LEAST_ASSUMED_DRIFT), MOST_ASSUMED_DRIFT), "assumed")


def measured_drift(points: Sequence[Point]) -> Drift | None:
    """From the steps between successive timings in equal conditions, if there are enough."""
    timed = [(point.median_seconds, point.conditions) for point in points if point.median_seconds]
    steps = [math.log(b / a) for (a, then), (b, now) in itertools.pairwise(timed) if then == now]
    if len(steps) < FEWEST_STEPS_FOR_DRIFT:
        return None
    typical = math.sqrt(statistics.fmean(step**2 for step in steps))
    # Neighbouring steps share a timing, so each is worth about two thirds of an independent one.
    return Drift(max(typical, LEAST_MEASURED_DRIFT), "history", freedom=len(steps) * 2 / 3)


def _winsorized(values: Sequence[float]) -> tuple[list[float], list[float]]:
    """The values with the outer ones pulled in, and the inner ones alone."""
    cut = max(min(int(len(values) * _TRIMMED), (len(values) - _FEWEST_KEPT) // 2), 0)
    inner = sorted(values)[cut : len(values) - cut]
    return [inner[0]] * cut + inner + [inner[-1]] * cut, inner


def _trimmed_mean(values: Sequence[float]) -> _Mean:
    pulled_in, inner = _winsorized(values)
    squares = deviation(pulled_in) ** 2 * (len(values) - 1)
    return _Mean(statistics.fmean(inner), squares / (len(inner) * (len(inner) - 1)), len(inner) - 1)


def _estimate(centre: float, errors: Sequence[_Mean], miss: float) -> Estimate:
    from scipy.special import stdtrit  # A third of the time that scipy.stats takes to import.

    variance = sum(error.variance for error in errors)
    uncertainty = sum(error.variance**2 / error.freedom for error in errors)
    freedom = variance**2 / uncertainty if uncertainty else math.inf  # Welch and Satterthwaite.
    reach = float(stdtrit(min(freedom, 1e6), 1 - miss / 2)) * math.sqrt(variance)
    interval = (math.exp(centre - reach), math.exp(centre + reach)) if reach < _USELESS_REACH else None
    return math.exp(centre), interval
