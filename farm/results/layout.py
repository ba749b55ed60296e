"""Results as rows and sentences of plain text, which the terminal and each kind of report then escape."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from farm.core.errors import Status
from farm.core.result import Result, Run, Stopped
from farm.results.comparison import Comparison, Pair, Skipped
from farm.results.conditions import MARKS, marks
from farm.results.figures import Interval, reach, timing
from farm.results.series import Series
from farm.results.store import RunSummary
from farm.results.wording import (
    ABSENT,
    counted,
    duration,
    marked,
    moment,
    number,
    parameters_text,
    percent,
    short_commit,
    with_parameters,
)

_STOPPED = {
    Stopped.PRECISE: "the interval was tight",
    Stopped.BUDGET: "the budget was spent",
    Stopped.PROCESSES: "that many processes were the limit",
    Stopped.DECIDED: "its comparison was decided",
    Stopped.INTERRUPTED: "it was interrupted",
}
_DRIFT_SOURCES = {"given": "as given", "history": "measured from earlier runs", "assumed": "assumed"}
_MOST_NAMED = 3


@dataclass(frozen=True)
class Table:
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]


def job_name(job: Result | Series | Skipped) -> str:
    return f"{job.device} / {job.workload} / {job.schedule}"


def job_title(job: Result | Series | Skipped) -> str:
    return with_parameters(job_name(job), job.parameters)


def work(result: Result) -> str:
    """Its parameters. A Python function has none, so there the shapes of its inputs stand for them."""
    if result.evaluation_digest and result.input_shapes and not result.parameters:
        return f"inputs={result.input_shapes}"
    return parameters_text(result.parameters)


def _with_work(table: Table, results: Sequence[Result]) -> Table:
    cells = [work(result) for result in results]
    if not any(cells):
        return table
    return Table(
        (*table.headers, "parameters"), [(*row, cell) for row, cell in zip(table.rows, cells, strict=True)]
    )


def run_name(run: Run | RunSummary) -> str:
    return f"{run.id} ({run.label})" if run.label else run.id


def run_headline(run: Run) -> str:
    ok = sum(result.status is Status.OK for result in run.results)
    missing = run.jobs - len(run.results)
    rest = f", {missing} without a result" if missing else ""
    return f"Run {run_name(run)}, {run.state}: {ok} of {counted(run.jobs, 'job')} ok{rest}"


def results_table(run: Run) -> Table:
    rows = [(r.device, r.workload, r.schedule, *_figures(r)) for r in run.results]
    headers = ("device", "workload", "schedule", "median", "spread", "GFLOP/s", "verified")
    return _with_work(Table(headers, rows), run.results)


def _figures(result: Result) -> tuple[str, str, str, str]:
    timed = timing(result)
    if timed is None:
        return result.status.value, ABSENT, ABSENT, ABSENT
    median = marked(duration(timed.median_seconds), (m for m in marks(result) if m != "unverified"))
    return median, percent(timed.spread), number(timed.gflops), "yes" if result.verified else "unverified"


def sampling_note(result: Result) -> str | None:
    """How sure the median is, and why sampling stopped there."""
    timed = timing(result)
    if timed is None:
        return None
    if result.same_as is not None:
        return "the same artifact as the new one, which alone was timed"
    interval = timed.interval_seconds
    sure = f"±{reach(timed.median_seconds, interval):.1%}" if interval else "no interval"
    samples = counted(len(result.samples_seconds), "single call" if timed.single_calls else "batch mean")
    why = f"; stopped because {_STOPPED[result.stopped]}" if result.stopped else ""
    cooled = f"; waited {result.cooled_seconds:.0f} s to cool" if result.cooled_seconds >= 1 else ""
    return f"{sure} from {counted(len(result.processes), 'process')}, {samples}{why}{cooled}"


def sampling_notes(run: Run) -> list[str]:
    return [f"{job_name(result)}: {note}" for result in run.results if (note := sampling_note(result))]


def failure(result: Result) -> str:
    return f"{result.status}: {result.error}" if result.error else result.status.value


def mark_notes(run: Run) -> list[str]:
    timed = [result for result in run.results if result.status is Status.OK]
    return _gathered(((MARKS[mark], job_name(r)) for r in timed for mark in marks(r)), len(timed))


def warning_notes(run: Run) -> list[str]:
    return _gathered(
        ((warning, job_name(r)) for r in run.results for warning in r.warnings), len(run.results)
    )


def runs_table(runs: Sequence[RunSummary]) -> Table:
    rows = [
        (
            run.id,
            run.label or ABSENT,
            moment(run.started_at),
            ABSENT if run.finished_at is None else f"{run.finished_at - run.started_at:.0f} s",
            run.state.value,
            *map(str, (run.jobs, run.ok, run.failed)),
        )
        for run in runs
    ]
    return Table(("run", "label", "started", "took", "state", "jobs", "ok", "failed"), rows)


def history_table(series: Series) -> Table:
    rows = []
    before = None
    for point, changes, step in zip(series.points, series.changes(), series.steps(), strict=True):
        median, interval = point.median_seconds, point.interval_seconds
        rows.append(
            (
                moment(point.finished_at),
                point.run,
                point.label or ABSENT,
                short_commit(point.commit) + (" <- stepped" if step else ""),
                marked(duration(median), point.marks) if median else point.status.value,
                f"±{reach(median, interval):.1%}" if median and interval else ABSENT,
                f"{median / before - 1:+.1%}" if median and before else ABSENT,
                "; ".join(map(str, changes)),
            )
        )
        before = median or before
    headers = ("finished", "run", "label", "commit", "median", "interval", "change", "conditions changed")
    return Table(headers, rows)


def step_notes(series: Series) -> list[str]:
    notes = []
    for point, step in zip(series.points, series.steps(), strict=True):
        if step:
            before, after = short_commit(step.from_commit), short_commit(step.to_commit)
            where = f"runs {step.from_run} and {point.run}"
            if step.from_commit and step.to_commit:
                where = f"{where}, both at {after}" if before == after else f"commits {before} and {after}"
            cause = "; the artifact is the same, so the device or its conditions changed" * step.same_artifact
            notes.append(f"It stepped by {step.ratio - 1:+.1%} between {where}{cause}.")
    return notes


def comparison_headline(comparison: Comparison) -> str:
    second = run_name(comparison.second)
    if comparison.against:
        return f"The time of each new artifact divided by that of the one kept from run {comparison.against}"
    if comparison.baseline is not None:
        return f'Run {second}: each variant\'s time divided by that of "{comparison.baseline}"'
    return f"The time in run {second} divided by that in run {run_name(comparison.first)}"


def comparison_table(comparison: Comparison) -> Table:
    sides = ("first", "second") if comparison.baseline is None else ("baseline", "variant")
    sides = ("kept", "new") if comparison.against else sides
    rows = [
        (
            pair.second.device,
            pair.second.workload,
            pair.second.schedule,
            *(marked(duration(side.median_seconds), marks(side)) for side in (pair.first, pair.second)),
            number(pair.ratio),
            _between(pair.interval),
            verdict_name(pair),
        )
        for pair in comparison.pairs
    ]
    headers = ("device", "workload", "schedule", *sides, "ratio", "interval", "verdict")
    return _with_work(Table(headers, rows), [pair.second for pair in comparison.pairs])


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
    notes += [f"Differs for {note}" for note in _gathered(changed, len(pairs))]
    return notes + [f"Not compared: {job_name(job)}: {job.reason}" for job in comparison.skipped]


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
    if "assumed" in drifts:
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


def _gathered(remarks: Iterable[tuple[str, str]], jobs: int) -> list[str]:
    """Each remark once, after the jobs that it is about."""
    about = defaultdict(list)
    for remark, name in remarks:
        about[remark].append(name)
    notes = []
    for remark, names in about.items():
        more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        who = "every job" if len(names) == jobs > 1 else ", ".join(names[:_MOST_NAMED]) + more
        notes.append(f"{who}: {remark}")
    return notes
