"""Stored results and all that is derived from them: statistics, comparisons, reports and metrics.

Importing this is quick: pydantic, scipy, jinja2 and prometheus_client are loaded where they are used.
"""

from farm.results import layout, logs, wording
from farm.results.comparison import (
    Comparison,
    Pair,
    Skipped,
    Verdict,
    compare,
    compare_kept,
    compare_variants,
)
from farm.results.conditions import Difference, marks
from farm.results.disturbances import timing_warnings
from farm.results.figures import Timing, timing
from farm.results.gate import Gate, GateOutcome, judge
from farm.results.json_forms import comparison_json, history_json, run_json, runs_json, status_json
from farm.results.metrics import metrics_text
from farm.results.ranking import Choice, Ranking, rankings
from farm.results.report import write_report
from farm.results.report.page import html_report, templates
from farm.results.report.spreadsheet import times_csv
from farm.results.selection import RunFilter
from farm.results.series import Point, Series
from farm.results.stopping import leaving, should_stop
from farm.results.store import RunSummary, Store, new_run_id

__all__ = [
    "Choice",
    "Comparison",
    "Difference",
    "Gate",
    "GateOutcome",
    "Pair",
    "Point",
    "Ranking",
    "RunFilter",
    "RunSummary",
    "Series",
    "Skipped",
    "Store",
    "Timing",
    "Verdict",
    "compare",
    "compare_kept",
    "compare_variants",
    "comparison_json",
    "history_json",
    "html_report",
    "judge",
    "layout",
    "leaving",
    "logs",
    "marks",
    "metrics_text",
    "new_run_id",
    "rankings",
    "run_json",
    "runs_json",
    "should_stop",
    "status_json",
    "templates",
    "times_csv",
    "timing",
    "timing_warnings",
    "wording",
    "write_report",
]
