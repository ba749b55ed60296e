"""A run as CSV: a row for each result, with unrounded numbers in seconds."""

from __future__ import annotations

import csv
import io
from datetime import UTC, datetime

from farm.core.runs.measurements import QUANTITIES, speed
from farm.core.runs.result import Run
from farm.core.wording import printable
from farm.results.analysis.comparison import Comparison
from farm.results.layout import work
from farm.results.report.json_forms import result_json
from farm.results.storage.documents import mapping
from farm.results.storage.selection import RunFilter
from farm.results.storage.store import TIME_COLUMNS, Store

_COLUMNS = (
    *("run", "label", "commit", "device", "workload", "parameters", "variant", "engine", "compute", "status"),
    *("median_seconds", "low_seconds", "high_seconds", "spread", "gflops", "missed_deadlines"),
    *(quantity.key for quantity in QUANTITIES if quantity is not speed.TIME),
    *("processes", "samples_are", "stopped", "verified", "max_abs_error", "marks"),
    *("model", "threads", "tvm_build", "engine_version", "artifact", "conditions", "warnings", "error"),
)
_COMPARISON_COLUMNS = ("ratio", "ratio_low", "ratio_high", "verdict")


def csv_report(_store: Store, run: Run, comparison: Comparison | None = None) -> str:
    pairs = {pair.second.job: pair for pair in comparison.pairs} if comparison else {}
    columns = _COLUMNS + (_COMPARISON_COLUMNS if comparison else ())
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(columns)
    for result in run.results:
        row = result_json(result)
        row.update(parameters=work(result), run=run.id, label=run.label, processes=len(result.processes))
        row["low_seconds"], row["high_seconds"] = row["interval_seconds"] or (None, None)
        row["conditions"] = [f"{name}={value}" for name, value in row["conditions"].items()]
        if pair := pairs.get(result.job):
            row["ratio"], row["verdict"] = pair.ratio, pair.verdict
            row["ratio_low"], row["ratio_high"] = pair.interval or (None, None)
        writer.writerow(_cell(row.get(column)) for column in columns)
    return text.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, list):
        value = " | ".join(value)
    if not isinstance(value, str):
        return value
    text = printable(value)
    # A spreadsheet runs a cell that starts with one of these as a formula, quoted or not.
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def times_csv(store: Store, only: RunFilter) -> str:
    """Of several runs, from the store's own columns."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(TIME_COLUMNS)
    for values in store.times(only):
        row = dict(zip(TIME_COLUMNS, values, strict=True))
        row["finished_at"] = datetime.fromtimestamp(row["finished_at"], UTC).isoformat(timespec="seconds")
        row["parameters"] = " ".join(
            f"{name}={value}" for name, value in mapping(row["parameters"], str).items()
        )
        writer.writerow(map(_cell, row.values()))
    return text.getvalue()
