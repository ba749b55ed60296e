"""The figures derived from one result's samples."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from farm.core.runs.measurements.intervals import Interval, median_interval, process_medians
from farm.core.runs.result import Result

_MAD_TO_DEVIATION = 1.4826
# A percentile is given only with enough calls for one to lie beyond it.
_CALLS_FOR_PERCENTILE = {50: 2, 90: 10, 99: 100}


@dataclass(frozen=True)
class Timing:
    median_seconds: float
    interval_seconds: Interval | None
    """The median's 95% interval; None with too few processes."""
    spread: float | None
    gflops: float | None
    single_calls: bool
    """Whether every sample is one call. If not, the samples are batch means."""


def timing(result: Result) -> Timing | None:
    """Return nothing for a job that was not timed, or whose result is wrong."""
    if not result.status.is_timed or not result.processes:
        return None
    medians = process_medians(result.processes)
    median = statistics.median(medians)
    return Timing(
        median_seconds=median,
        interval_seconds=median_interval(medians),
        spread=spread(medians),
        gflops=result.flops / median / 1e9 if result.flops else None,
        single_calls=all(process.calls_per_sample == 1 for process in result.processes),
    )


def reach(median: float, interval: Interval) -> float:
    """How far the interval's further end lies from the median, as a fraction of it."""
    return max(median - interval[0], interval[1] - median) / median


def spread(values: Sequence[float]) -> float | None:
    """A standard deviation that outliers do not move, as a fraction of the median."""
    if len(values) < 2:
        return None
    median = statistics.median(values)
    return _MAD_TO_DEVIATION * statistics.median(abs(value - median) for value in values) / median


def percentiles(result: Result) -> dict[int, float]:
    """Over single calls only: a batch mean hides the slow calls that a percentile is asked about."""
    if not result.status.is_timed or any(p.calls_per_sample != 1 for p in result.processes):
        return {}
    calls = sorted(result.samples_seconds)
    return {
        percent: calls[math.ceil(len(calls) * percent / 100) - 1]
        for percent, needed in _CALLS_FOR_PERCENTILE.items()
        if len(calls) >= needed
    }
