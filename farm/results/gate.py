"""Whether a comparison lets a change through."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from farm.core.errors import Status
from farm.core.result import Run
from farm.results import layout, ratios
from farm.results.comparison import SINGLE_MISS, Comparison, Pair, Verdict, compare_kept, least_regression
from farm.results.wording import counted, duration, size

_SIZES = {
    "peak_memory_bytes": ("peak memory", 4 << 20),
    "peak_gpu_memory_bytes": ("peak GPU memory", 1 << 20),
    "artifact_bytes": ("the artifact", 256 << 10),
}
"""By field, its name and the least growth that counts. Resident memory moves in huge pages of 2 MiB."""
_TIMES = {"load_seconds": "loading", "first_call_seconds": "the first call"}
_LEAST_SECONDS = 0.01
_FEWEST_PAIRS = 5
_MOST_NAMED = 5


class GateOutcome(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    UNDECIDED = "undecided"


@dataclass(frozen=True)
class Gate:
    percent: float
    failures: tuple[str, ...]
    undecided: tuple[str, ...]
    """Each a sentence about one job."""
    new: tuple[str, ...] = ()
    vanished: tuple[str, ...] = ()
    """The names of the jobs that only the new side has, and of those that only the old side has."""

    @property
    def outcome(self) -> GateOutcome:
        if self.failures:
            return GateOutcome.FAILED
        return GateOutcome.UNDECIDED if self.undecided else GateOutcome.PASSED

    @property
    def headline(self) -> str:
        verdict = {
            GateOutcome.FAILED: f"The gate failed: {counted(len(self.failures), 'problem')}",
            GateOutcome.UNDECIDED: f"The gate could not decide on {counted(len(self.undecided), 'job')}",
            GateOutcome.PASSED: f"The gate passed: nothing is {self.percent:g}% slower",
        }[self.outcome]
        return verdict + _named(self.new, "new job") + _named(self.vanished, "vanished job")


def judge(comparison: Comparison, percent: float) -> Gate:
    """It passes only if every job was compared and is within the limit, or is new."""
    judged = [judge_pair(pair, percent) for pair in comparison.pairs]
    failures = [sentence for outcome, sentence in judged if outcome is GateOutcome.FAILED]
    undecided = [sentence for outcome, sentence in judged if outcome is GateOutcome.UNDECIDED]
    run, failed = comparison.second, set()
    if comparison.against:
        broken = {layout.job_name(job) for job in comparison.skipped if job.broken}
        for result in run.results:
            if result.status is not Status.OK and result.same_as is None:
                failed.add(result.job_name)
                if layout.job_name(result) not in broken:
                    what = "not compared" if result.is_kept else "failed"
                    failures.append(f"{what}: {layout.job_title(result)}: {layout.failure(result)}")
    for job in comparison.skipped:
        if job.broken:
            failures.append(f"regression: {layout.job_title(job)}: {job.reason}")
        elif not (job.new or job.vanished or (job.device, job.workload, job.schedule) in failed):
            undecided.append(f"undecided: {layout.job_title(job)} was not compared: {job.reason}")
    if not failures and len(run.results) < run.jobs:
        failures.append(f"run {run.id} has no result for {counted(run.jobs - len(run.results), 'job')}")
    if not failures and not comparison.pairs:
        failures.append("nothing could be compared, so a regression cannot be ruled out")
    new = tuple(layout.job_title(job) for job in comparison.skipped if job.new)
    vanished = tuple(layout.job_title(job) for job in comparison.skipped if job.vanished)
    return Gate(percent, tuple(failures), tuple(undecided), new, vanished)


def gate_of(run: Run) -> Gate | None:
    """Judge a run that was given a limit against its kept artifacts."""
    return None if run.regression_percent is None else judge(compare_kept(run), run.regression_percent)


def _named(jobs: Sequence[str], kind: str) -> str:
    more = f" and {len(jobs) - _MOST_NAMED} more" if len(jobs) > _MOST_NAMED else ""
    return f"; {counted(len(jobs), kind)}: {', '.join(jobs[:_MOST_NAMED])}{more}" if jobs else ""


def judge_pair(pair: Pair, percent: float) -> tuple[GateOutcome, str]:
    """With the reason, unless it passes."""
    name = layout.job_title(pair.second)
    if pair.different_work:
        return GateOutcome.UNDECIDED, f"undecided: {name} did different work ({pair.different_work})"
    if pair.verdict is Verdict.SLOWER and pair.ratio >= 1 + percent / 100:
        return GateOutcome.FAILED, f"regression: {name} is {pair.ratio - 1:.1%} slower (limit {percent:g}%)"
    if grown := _grown(pair, percent):
        return GateOutcome.FAILED, f"regression: {name}: {' and '.join(grown)} (limit {percent:g}%)"
    if pair.interval and pair.interval[1] < least_regression(percent):
        return GateOutcome.PASSED, ""
    change = (
        f"lies between {pair.interval[0] - 1:+.1%} and {pair.interval[1] - 1:+.1%}"
        if pair.interval
        else "is unknown"
    )
    advice = "raise --budget" if pair.drift is None else "time both in one run, with `farm run --against`"
    return GateOutcome.UNDECIDED, f"undecided: the change in {name} {change} (limit {percent:g}%); {advice}"


def _grown(pair: Pair, percent: float) -> list[str]:
    """The parts of its footprint that have. Variants are meant to differ in theirs."""
    first, second, limit = pair.first, pair.second, least_regression(percent)
    if not first.is_kept and layout.job_name(first) != layout.job_name(second):
        return []
    found = []
    for field, (name, least) in _SIZES.items():
        before, after = getattr(first, field), getattr(second, field)
        if before and after and after >= max(before * limit, before + least):
            found.append(f"{name} grew from {size(before)} to {size(after)}")
    for field, name in _TIMES.items():
        before, after = getattr(first, field), getattr(second, field)
        if before and after and after >= before + _LEAST_SECONDS and _least_ratio(pair, field) > limit:
            found.append(f"{name} went from {duration(before)} to {duration(after)}")
    return found


def _least_ratio(pair: Pair, field: str) -> float:
    """Only processes that took turns can show it, since these times drift as the calls' do."""
    firsts = {process.turn: getattr(process, field) for process in pair.first.processes}
    both = ((firsts.get(process.turn), getattr(process, field)) for process in pair.second.processes)
    steps = [math.log(after / before) for before, after in both if before and after]
    if pair.drift or len(steps) < _FEWEST_PAIRS:
        return 0.0
    interval = ratios.paired(steps, SINGLE_MISS)[1]
    return interval[0] if interval else 0.0
