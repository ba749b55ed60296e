"""Results as rows and sentences of plain text, which the terminal and each kind of report then escape."""

from farm.results.layout.comparisons import (
    comparison_headline,
    comparison_notes,
    comparison_table,
    skipped_reason,
    verdict_name,
)
from farm.results.layout.durations import TRACES, sustained_note, sustained_notes
from farm.results.layout.histories import history_table, runs_table, step_notes
from farm.results.layout.ranked import ranking_headline, ranking_table
from farm.results.layout.runs import (
    Table,
    failure,
    job_name,
    job_title,
    mark_notes,
    measurements_note,
    results_table,
    run_headline,
    run_name,
    sampling_note,
    sampling_notes,
    warning_notes,
    work,
)

__all__ = [
    "TRACES",
    "Table",
    "comparison_headline",
    "comparison_notes",
    "comparison_table",
    "failure",
    "history_table",
    "job_name",
    "job_title",
    "mark_notes",
    "measurements_note",
    "ranking_headline",
    "ranking_table",
    "results_table",
    "run_headline",
    "run_name",
    "runs_table",
    "sampling_note",
    "sampling_notes",
    "skipped_reason",
    "step_notes",
    "sustained_note",
    "sustained_notes",
    "verdict_name",
    "warning_notes",
    "work",
]
