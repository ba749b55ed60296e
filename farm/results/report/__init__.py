"""A run as a document: one self-contained HTML page, Markdown, CSV or JUnit XML."""

from __future__ import annotations

from pathlib import Path

from farm.core.errors import InputError
from farm.core.runs.result import Run
from farm.results.analysis.comparison import Comparison, compare_kept
from farm.results.report.junit import junit_report
from farm.results.report.markdown import markdown_report
from farm.results.report.page import html_report
from farm.results.report.spreadsheet import csv_report
from farm.results.storage.store import Store

_FORMATS = {
    ".html": html_report,
    ".htm": html_report,
    ".md": markdown_report,
    ".csv": csv_report,
    ".xml": junit_report,
}


def write_report(path: Path, store: Store, run: Run, comparison: Comparison | None = None) -> None:
    """The path's extension chooses the format."""
    render = _FORMATS.get(path.suffix.lower())
    if render is None:
        raise InputError(
            f"{path}: cannot tell the format; end the name in .html, .md or .csv, or .xml for JUnit"
        )
    text = render(store, run, comparison or (compare_kept(run) if run.against else None))
    try:
        path.write_text(text, encoding="utf-8", errors="replace", newline="")
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from error
