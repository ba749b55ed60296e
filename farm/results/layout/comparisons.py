"""A comparison's table and notes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from farm.core.runs.measurements.intervals import Interval
from farm.core.wording import (
    ABSENT,
    counted,
    duration,
    marked,
    number,
    percent,
)
from farm.results.analysis.comparison import Comparison, Pair, Skipped
from farm.results.analysis.conditions import marks
from farm.results.layout.runs import (
    Table,
    gathered,
    job_name,
    run_name,
    with_columns,
    work,
)

_DRIFT_SOURCES = {"given": "as given", "history": "measured from earlier runs", "assumed": "assumed"}


def comparison_headline(comparison: Comparison) -> str:
    second = run_name(comparison.second)
    if comparison.against:
        runs = " or ".join(comparison.baseline_runs)
        return f"The time of each new artifact divided by that of the one kept from run {runs}"
    if comparison.baseline is not None:
        return f'Run {second}: each {comparison.varied}\'s time divided by that of "{comparison.baseline}"'
    return f"The time in run {second} divided by that in run {run_name(comparison.first)}"


def comparison_table(comparison: Comparison) -> Table:
    sides = ("first", "second") if comparison.baseline is None else ("baseline", "compared")
    sides = ("kept", "new") if comparison.against else sides
    rows = [
        (
            pair.second.device,
            pair.second.workload,
            pair.second.variant,
            *(marked(duration(side.median_seconds), marks(side)) for side in (pair.first, pair.second)),
            number(pair.ratio),
            _between(pair.interval),
            verdict_name(pair),
        )
        for pair in comparison.pairs
    ]
    headers = ("device", "workload", "variant", *sides, "ratio", "interval", "verdict")
    return with_columns(
        Table(headers, rows), [pair.second for pair in comparison.pairs], {"parameters": work}
    )


def verdict_name(pair: Pair) -> str:
    return "different work" if pair.different_work else pair.verdict.value


def comparison_notes(comparison: Comparison) -> list[str]:
    pairs = comparison.pairs
    notes = [
        f"{job_name(pair.second)}: the two sides did different work ({pair.different_work}), so their ratio "
        "is no verdict."
        for pair in pairs
        if pair.different_work
    ]
    if alike := len(pairs) - len(notes):
        notes.append(
            f"Geometric mean of {counted(alike, 'ratio')}: {number(comparison.geometric_mean)}. "
            f"Each interval has {_confidence(comparison.confidence)} confidence."
        )
        notes += _method_notes(pairs)
    changed = ((str(change), job_name(pair.second)) for pair in pairs for change in pair.differences)
    notes += [f"Differs for {note}" for note in gathered(changed, len(pairs))]
    return notes + [f"Not compared: {job_name(job)}: {skipped_reason(job)}" for job in comparison.skipped]


def skipped_reason(job: Skipped) -> str:
    if job.new or job.vanished:
        return (
            "new: there is no earlier job of its name" if job.new else "vanished: this run does not have it"
        )
    return job.reason


def _method_notes(pairs: Sequence[Pair]) -> list[str]:
    drifts = defaultdict(list)
    for pair in pairs:
        if pair.drift:
            drifts[pair.drift.source].append(pair.drift.deviation)
    notes = []
    if same := sum(pair.first.same_as is not None for pair in pairs):
        notes.append(f"{same} of {len(pairs)} built the very artifact that was kept, and timed it once.")
    if interleaved := sum(pair.drift is None for pair in pairs) - same:
        notes.append(f"{interleaved} of {len(pairs)} interleaved, so drift cancels.")
    for source, found in drifts.items():
        amount = " to ".join(dict.fromkeys((percent(min(found)), percent(max(found)))))
        notes.append(
            f"{len(found)} of {len(pairs)} timed apart, allowing for drift of {amount} "
            f"({_DRIFT_SOURCES[source]})."
        )
    if "assumed" in drifts and all(pair.first.device == pair.second.device for pair in pairs):
        notes.append(
            "A shared machine can drift more than that. Jobs of one run are surer: `farm run --against` "
            "times an earlier run's artifacts beside the new ones."
        )
    return notes


def _confidence(level: float) -> str:
    """With as many nines as it takes to differ from 100%."""
    return f"{100 - float(f'{100 * (1 - level):.2g}'):.10g}%"


def _between(interval: Interval | None) -> str:
    return f"{number(interval[0])} to {number(interval[1])}" if interval else ABSENT
