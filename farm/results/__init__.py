"""Stored results and all that is derived from them.

Importing this is quick: pydantic, scipy, jinja2 and prometheus_client are loaded where they are used.
"""

from farm.results.analysis.comparison import (
    Comparison,
    Pair,
    Verdict,
    compare,
    compare_kept,
    compare_variants,
)
from farm.results.analysis.figures import timing
from farm.results.analysis.gate import Gate, GateOutcome, judge
from farm.results.report import write_report
from farm.results.storage.store import Store

__all__ = [
    "Comparison",
    "Gate",
    "GateOutcome",
    "Pair",
    "Store",
    "Verdict",
    "compare",
    "compare_kept",
    "compare_variants",
    "judge",
    "timing",
    "write_report",
]
