"""Whether a comparison lets a change through."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum

from farm.core.errors import Status
from farm.results import layout
from farm.results.comparison import Comparison, Pair, Verdict, least_regression
from farm.results.wording import counted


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

    @property
    def outcome(self) -> GateOutcome:
        if self.failures:
            return GateOutcome.FAILED
        return GateOutcome.UNDECIDED if self.undecided else GateOutcome.PASSED

    @property
    def headline(self) -> str:
        return {
            GateOutcome.FAILED: f"The gate failed: {counted(len(self.failures), 'problem')}",
            GateOutcome.UNDECIDED: f"The gate could not decide on {counted(len(self.undecided), 'job')}",
            GateOutcome.PASSED: f"The gate passed: nothing is {self.percent:g}% slower",
        }[self.outcome]


def judge(comparison: Comparison, percent: float) -> Gate:
    judged = [judge_pair(pair, percent) for pair in comparison.pairs]
    failures = [sentence for outcome, sentence in judged if outcome is GateOutcome.FAILED]
    failures += [
        f"regression: {layout.job_title(job)}: {job.reason}" for job in comparison.skipped if job.broken
    ]
    if comparison.against:
        named = {layout.job_name(job) for job in comparison.skipped if job.broken}
        for result in comparison.second.results:
            if (
                result.status is not Status.OK
                and result.same_as is None
                and layout.job_name(result) not in named
            ):
                what = "not compared" if result.is_kept else "failed"
                failures.append(f"{what}: {layout.job_title(result)}: {layout.failure(result)}")
    if not failures and all(pair.different_work for pair in comparison.pairs):
        failures = ["nothing could be compared, so a regression cannot be ruled out"]
    undecided = [sentence for outcome, sentence in judged if outcome is GateOutcome.UNDECIDED]
    return Gate(percent, tuple(failures), tuple(undecided))


def judge_pair(pair: Pair, percent: float) -> tuple[GateOutcome, str]:
    """With the reason, unless it passes."""
    name = layout.job_title(pair.second)
    if pair.different_work:
        return GateOutcome.UNDECIDED, f"undecided: {name} did different work ({pair.different_work})"
    if pair.verdict is Verdict.SLOWER and pair.ratio >= 1 + percent / 100:
        return GateOutcome.FAILED, f"regression: {name} is {pair.ratio - 1:.1%} slower (limit {percent:g}%)"
    if pair.interval and pair.interval[1] < least_regression(percent):
        return GateOutcome.PASSED, ""
    change = (
        f"lies between {pair.interval[0] - 1:+.1%} and {pair.interval[1] - 1:+.1%}"
        if pair.interval
        else "is unknown"
    )
    advice = "raise --budget" if pair.drift is None else "time both in one run, with `farm run --against`"
    return GateOutcome.UNDECIDED, f"undecided: the change in {name} {change} (limit {percent:g}%); {advice}"
