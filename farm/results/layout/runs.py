"""A run's results, and what the other layouts share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from farm.core.errors import Status
from farm.core.runs.measurements import QUANTITIES, speed
from farm.core.runs.result import Result, Run, Stopped
from farm.core.runs.workload import Compute
from farm.core.wording import (
    ABSENT,
    amount,
    counted,
    duration,
    marked,
    number,
    parameters_text,
    percent,
    size,
    with_parameters,
)
from farm.results.analysis import as_used
from farm.results.analysis.comparison import Skipped
from farm.results.analysis.conditions import MARKS, marks
from farm.results.analysis.figures import percentiles, reach, timing
from farm.results.analysis.ranking import rankings
from farm.results.analysis.series import Series
from farm.results.storage.store import RunSummary

_STOPPED = {
    Stopped.PRECISE: "the interval was tight",
    Stopped.BUDGET: "the budget was spent",
    Stopped.PROCESSES: "that many processes were the limit",
    Stopped.DECIDED: "its comparison was decided",
    Stopped.DURATION: "its duration was over",
    Stopped.INTERRUPTED: "it was interrupted",
}
_MOST_NAMED = 3


@dataclass(frozen=True)
class Table:
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]


def job_name(job: Result | Series | Skipped) -> str:
    return f"{job.device} / {job.workload} / {job.variant}"


def job_title(job: Result | Series | Skipped) -> str:
    return with_parameters(job_name(job), job.parameters)


def work(result: Result) -> str:
    """Its parameters. A Python function has none, so there the shapes of its inputs stand for them."""
    if result.evaluation_digest and result.input_shapes and not result.parameters:
        return f"inputs={result.input_shapes}"
    return parameters_text(result.parameters)


def with_columns(
    table: Table, results: Sequence[Result], columns: Mapping[str, Callable[[Result], str]]
) -> Table:
    """With those of the columns that say something about a result."""
    cells = {header: [cell(result) for result in results] for header, cell in columns.items()}
    telling = {header: column for header, column in cells.items() if set(column) - {"", ABSENT}}
    rows = [(*row, *more) for row, *more in zip(table.rows, *telling.values(), strict=True)]
    return Table((*table.headers, *telling), rows)


def run_name(run: Run | RunSummary) -> str:
    return f"{run.id} ({run.label})" if run.label else run.id


def run_headline(run: Run) -> str:
    ok = sum(result.status is Status.OK for result in run.results)
    missing = run.jobs - len(run.results)
    rest = f", {missing} without a result" if missing else ""
    return f"Run {run_name(run)}, {run.state}: {ok} of {counted(run.jobs, 'job')} ok{rest}"


def results_table(run: Run) -> Table:
    rows = [(r.device, r.workload, r.variant, *_figures(r)) for r in run.results]
    headers = ("device", "workload", "variant", "median", "spread", "GFLOP/s", "verified")
    columns: dict[str, Callable[[Result], str]] = {}
    if any((result.batch or 1) > 1 for result in run.results):
        columns["items/s"] = lambda result: number(result.value(speed.THROUGHPUT))
    if any(result.rate_hz for result in run.results):
        columns["p90"] = lambda result: duration(percentiles(result).get(90))
        columns["p99"] = lambda result: duration(percentiles(result).get(99))
        columns["missed"] = _missed
    if not rankings(run):  # Which would have these.
        columns |= {"memory": memory, "load": lambda result: duration(result.load_seconds)}
    return with_columns(Table(headers, rows), run.results, {**columns, "score": score, "parameters": work})


def memory(result: Result) -> str:
    beside = f" + {size(result.peak_gpu_memory_bytes)} GPU" if result.peak_gpu_memory_bytes else ""
    return size(result.peak_memory_bytes) + beside


def score(result: Result) -> str:
    """Return its score with the 95% interval, and what a lower precision loses against the float model."""
    if (found := result.score) is None:
        return ABSENT
    name = found.metric if found.has_labels else f"{found.metric} agreement"
    text = f"{name} {percent(found.value)} ({' to '.join(map(percent, found.interval))})"
    return text if result.compute == Compute.FLOAT32 else f"{text}, loss {found.loss_points:.2f} points"


def _missed(result: Result) -> str:
    counts = as_used.deadlines(result)
    return f"{counts[0]} of {counts[1]}" if counts else ABSENT


def measurements_note(result: Result) -> str:
    """List all its measurements but the time."""
    parts = {q.title: amount(result.value(q), q.unit) for q in QUANTITIES if q is not speed.TIME}
    parts["missed deadlines"] = _missed(result)
    return " · ".join(f"{name} {text}" for name, text in parts.items() if text != ABSENT)


def median_time(result: Result) -> str:
    return marked(duration(result.median_seconds), (m for m in marks(result) if m != "unverified"))


def _figures(result: Result) -> tuple[str, str, str, str]:
    timed = timing(result)
    if timed is None:
        return result.status.value, ABSENT, ABSENT, ABSENT
    return (
        median_time(result),
        percent(timed.spread),
        number(timed.gflops),
        "yes" if result.verified else "unverified",
    )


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
    timed = [result for result in run.results if result.status.is_timed]
    return gathered(((MARKS[mark], job_name(r)) for r in timed for mark in marks(r)), len(timed))


def warning_notes(run: Run) -> list[str]:
    return gathered(((warning, job_name(r)) for r in run.results for warning in r.warnings), len(run.results))


def gathered(remarks: Iterable[tuple[str, str]], jobs: int) -> list[str]:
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
