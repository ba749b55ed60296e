"""When a job has been timed enough."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from farm.core.job import Sampling
from farm.core.result import Process, Stopped
from farm.results import ratios
from farm.results.comparison import Verdict, least_regression, miss_among, paired_steps, verdict
from farm.results.figures import FEWEST_FOR_INTERVAL, median_interval, process_medians, reach

# A process that takes no longer than this is worth running over budget, to get an interval at all.
CHEAP_PROCESS_SECONDS = 10.0
COMPARISON_BUDGETS = 6
"""A new artifact and its kept one may spend this many budgets between them."""
FEWEST_PAIRS_TO_PASS = 8
FEWEST_PAIRS_TO_FAIL = 20


def should_stop(processes: Sequence[Process], sampling: Sampling) -> Stopped | None:
    """Why no further process is needed, or None to run another."""
    if len(processes) >= max(sampling.min_processes, 1) and _precise(processes, sampling.precision):
        return Stopped.PRECISE
    return _limit_reached(processes, sampling)


def leaving(group: Sequence[Sequence[Process]], sampling: Sampling) -> list[Stopped | None]:
    """For each of some interleaved jobs, why it leaves the rotation now, or None if it stays.

    One that is precise early stays while the others need more, since a comparison uses only shared turns.
    """
    reasons = [should_stop(processes, sampling) for processes in group]
    return [
        reason if all(reasons) or _limit_reached(processes, sampling) else None
        for processes, reason in zip(group, reasons, strict=True)
    ]


def pair_leaving(
    kept: Sequence[Process], new: Sequence[Process], sampling: Sampling, percent: float | None, count: int
) -> Stopped | None:
    """For one of `count` comparisons, whose jobs each have enough processes for their own sakes."""
    spent = sum(process.device_seconds for process in (*kept, *new))
    if (
        spent * (1 + 2 / len(new)) >= COMPARISON_BUDGETS * sampling.budget_seconds
    ):  # With room for a slow round.
        return Stopped.BUDGET
    steps = paired_steps(kept, new)
    if len(steps) < FEWEST_PAIRS_TO_PASS or not (interval := ratios.paired(steps, miss_among(count))[1]):
        return None
    if interval[0] > least_regression(percent or 0):
        return Stopped.DECIDED if len(steps) >= FEWEST_PAIRS_TO_FAIL else None
    clear = (
        verdict(interval) is not Verdict.INCONCLUSIVE
        if percent is None
        else interval[1] < least_regression(percent)
    )
    return Stopped.DECIDED if clear else None


def _limit_reached(processes: Sequence[Process], sampling: Sampling) -> Stopped | None:
    count = len(processes)
    if count == 0:
        return None
    if count >= sampling.max_processes:
        return Stopped.PROCESSES
    spent = sum(process.device_seconds for process in processes)
    fewest = FEWEST_FOR_INTERVAL if spent / count <= CHEAP_PROCESS_SECONDS else 2
    return Stopped.BUDGET if spent >= sampling.budget_seconds and count >= fewest else None


def _precise(processes: Sequence[Process], precision: float) -> bool:
    medians = process_medians(processes)
    interval = median_interval(medians)
    return interval is not None and reach(statistics.median(medians), interval) <= precision
