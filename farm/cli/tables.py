"""What commands print. Names come from files and devices, so nothing here is read as markup."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from farm.core import wording
from farm.core.errors import Status
from farm.core.runs.result import Run
from farm.results import Comparison, compare_kept, layout
from farm.results.report.json_forms import Json, json_text

if TYPE_CHECKING:
    from rich.console import Console

_NUMERIC = re.compile(r"[-+±]?[0-9][0-9.,]*(%| [nµm]?s| [kMG]B)?( [(+].*)?")
_STYLES = {
    **dict.fromkeys((*Status, "slower", "down", "quarantined"), "red"),
    **dict.fromkeys(("ok", "ship", "verified", "faster", "idle"), "green"),
    **dict.fromkeys(("cancelled", "unverified", "inconclusive", "different work", "drained"), "yellow"),
}
_GAP = "  "


def print_json(whole: Json) -> None:
    """Print a document of `json_forms`, indented if a person reads it."""
    print(json_text(whole, indent=sys.stdout.isatty()))


def print_line(text: str = "", style: str = "") -> None:
    """One line of text, in a rich style if the output is a terminal."""
    line = _writable(text)
    if style and _styled():
        _console().print(line, style=style, soft_wrap=True)
    else:
        print(line)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A line for each row, never cut short. None shows as a dash, and columns of numbers align right."""
    body = [[wording.ABSENT if cell is None else _writable(str(cell)) for cell in row] for row in rows]
    columns = [_padded(column) for column in zip(map(_writable, headers), *body, strict=True)]
    if not (lines := list(zip(*columns, strict=True))):
        return
    if not _styled():
        print("\n".join(_GAP.join(line).rstrip() for line in lines))
        return

    from rich.text import Text

    console = _console()
    console.print(_GAP.join(lines[0]).rstrip(), style="bold", soft_wrap=True)
    for line in lines[1:]:
        text = Text(_GAP).join(Text(cell, _STYLES.get(cell.strip(), "")) for cell in line)
        text.rstrip()
        console.print(text, soft_wrap=True)


def print_run(run: Run, verbose: bool = False) -> None:
    """Print one table and what went wrong. A run against another has the comparison for its table."""
    if run.limits:
        _print_answer(run)
        if not verbose:
            return
        print_line()
    name = layout.job_name if run.against and not verbose else layout.row_names(run)
    if run.results and (verbose or not run.against):
        print_line(layout.results_headline(run), "bold")
        print_table(*layout.results_table(run, variants=verbose))
    if run.against:
        if verbose:
            print_line()
        print_comparison(compare_kept(run), verbose)
    _print_section("Over the duration", layout.sustained_notes(run), "")
    if verbose:
        _print_section("Sampling (95% interval of the median)", layout.sampling_notes(run, name), "dim")
    warnings = layout.mark_notes(run, name) + layout.warning_notes(run, name, each_figure=verbose)
    _print_section("Warnings", warnings, "yellow")
    errors = [note.replace("\n", "\n  ").split("\n") for note in layout.failure_notes(run)]
    _print_section("Errors", [line for lines in errors for line in lines], "red")
    print_line()
    at = f", at commit {wording.short_commit(run.commit)}" if run.commit else ""
    print_line(layout.run_headline(run) + at, "bold")


def _print_answer(run: Run) -> None:
    print_line(layout.answer_sentence(run), "bold")
    if run.results:
        print_line()
        print_table(*layout.answer_table(run))
    print_line()
    for note in layout.answer_notes(run):
        print_line(note)


def print_comparison(comparison: Comparison, whole: bool = True) -> None:
    print_line(layout.comparison_headline(comparison), "bold")
    print_table(*layout.comparison_table(comparison))
    if notes := layout.comparison_notes(comparison, whole):
        print_line()
    for note in notes:
        print_line(note)


def _print_section(title: str, lines: Sequence[str], style: str) -> None:
    if lines:
        print_line()
        print_line(title, "bold")
        for line in lines:
            print_line(f"  {line}", style)


def _padded(column: Sequence[str]) -> list[str]:
    widths = [len(cell) if cell.isascii() else _width(cell) for cell in column]
    widest = max(widths)
    # A status or a dash can stand in for a number.
    telling = [cell for cell in column[1:] if cell not in (*_STYLES, wording.ABSENT, "")]
    right = bool(telling) and all(map(_NUMERIC.fullmatch, telling))
    pads = (" " * (widest - width) for width in widths)
    return [pad + cell if right else cell + pad for cell, pad in zip(column, pads, strict=True)]


def _width(text: str) -> int:
    from rich.cells import cell_len

    return cell_len(text)


def _writable(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return wording.printable(text).encode(encoding, "backslashreplace").decode(encoding)


def _styled() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR")


def _console() -> Console:
    from rich.console import Console

    return Console(markup=False, emoji=False, highlight=False)
