"""The command that searches for faster schedules."""

import contextlib
import sys
import time
from collections.abc import Mapping
from typing import Annotated

import typer

import farm
from farm import config
from farm.cli import options
from farm.cli.progress import Display, interactive, note
from farm.cli.tables import print_json, print_line, print_table
from farm.core import wording
from farm.core.runs.job import RunOptions
from farm.results.report import json_forms
from farm.tuning.outcome import RecordComparison, Tuning, TuningFailed, TuningInterrupted, TuningProgress

LINE_SECONDS = 5.0


def tune(
    workload: options.WorkloadName,
    inventory: options.InventoryFile = None,
    devices: options.Devices = None,
    shapes: options.Shapes = None,
    keys: options.Keys = None,
    trials: Annotated[
        int, typer.Option(min=0, help="How many more candidates to try on each target. 0 only confirms.")
    ] = 256,
    budget: Annotated[float | None, options.duration("Start no more trials after this long.")] = None,
    priority: Annotated[int, typer.Option(help="Higher goes first in the queue.")] = RunOptions.priority,
    address: options.Address = None,
    as_json: options.AsJson = False,
) -> None:
    """Search the rules' options and MetaSchedule for faster code, for `--schedule tuned` to use."""
    suite = farm.load_suite([workload], (), shapes or (), keys=keys or ())
    loaded = farm.current_inventory(inventory)
    config.select(loaded, devices or ())
    with contextlib.ExitStack() as farm_open:
        try:
            with Display().live("Starting the farm") as display:
                tunings = farm.tune(
                    farm_open.enter_context(farm.connect(loaded, address=address)),
                    suite,
                    devices or (),
                    trials=trials,
                    budget=budget,
                    options=RunOptions(priority=priority),
                    on_progress=_Reporter(display),
                )
            status, last_word = 0, ""
        except TuningFailed as failed:
            tunings, status, last_word = failed.tunings, 1, str(failed)
        except TuningInterrupted as interrupted:
            tunings, status = interrupted.tunings, 130
            last_word = (
                "The trials are kept. `farm tune` goes on from them; `--trials 0` only confirms the best."
            )
        # Before the farm stops, which takes a moment.
        if as_json:
            print_json(json_forms.document(tunings=tunings))
        else:
            for tuning in tunings:
                _print_tuning(tuning, {w.name: w.parameters for w in suite.workloads}[tuning.workload])
        sys.stdout.flush()
        note(last_word)
    raise typer.Exit(status)


class _Reporter:
    def __init__(self, display: Display) -> None:
        self._display = display
        self._said, self._said_at, self._stage = "", 0.0, ("", False)

    def __call__(self, progress: TuningProgress) -> None:
        headline = f"{progress.workload}: {progress.activity}; {progress.done} of {progress.trials} trials"
        headline += f", {progress.failed} failed" if progress.failed else ""
        if progress.seconds_left is not None:
            minutes, seconds = divmod(round(progress.seconds_left), 60)
            headline += f", {minutes}:{seconds:02} left"
        details = []
        if (kernel := progress.kernel) and kernel.best_seconds:
            best, default = map(wording.duration, (kernel.best_seconds, kernel.default_seconds))
            details.append(f"{kernel.name}: best {best}, default {default}")
        self._display.show(headline, details)
        line, stage = "; ".join((headline, *details)), (progress.activity, bool(progress.done))
        due = stage != self._stage or time.monotonic() - self._said_at >= LINE_SECONDS
        if not interactive() and due and line != self._said:
            self._said, self._said_at, self._stage = line, time.monotonic(), stage
            note(line)


def _ratio(comparison: RecordComparison | None) -> str | None:
    if comparison is None:
        return None
    ends = " ({:.2f} to {:.2f})".format(*comparison.interval) if comparison.interval else ""
    return f"{comparison.ratio:.2f}{ends}"


def _print_tuning(tuning: Tuning, parameters: Mapping[str, str] | None = None) -> None:
    if not tuning.kernels:
        return
    print_line(
        wording.with_parameters(f"{tuning.workload} on {', '.join(tuning.devices)}", parameters or {}),
        "bold",
    )
    rows = [
        (
            kernel.name,
            kernel.calls,
            kernel.trials,
            wording.duration(kernel.default_seconds),
            wording.duration(kernel.best_seconds),
            _ratio(kernel.comparison),
            "its record" if kernel.uses_record else f"the default: {kernel.reason}",
        )
        for kernel in tuning.kernels
    ]
    print_table(("operator", "calls", "trials", "default", "best trial", "vs default", "tuned builds"), rows)
    earlier = f", after {tuning.earlier_trials} earlier" if tuning.earlier_trials else ""
    print_line(f"{wording.counted(tuning.trials, 'trial')} in {wording.duration(tuning.seconds)}{earlier}.")
    for status, count in tuning.failures.items():
        print_line(f"  {count} {status}; the first: {tuning.first_failures[status]}", "yellow")
    for warning in tuning.warnings:
        print_line(warning, "yellow")
    if tuning.options_comparison:
        kept = f"`tuned` takes {tuning.options} of them" if tuning.options else "that is no sure gain"
        ratio = _ratio(tuning.options_comparison)
        print_line(f"With the rules' best other options, it takes {ratio} of the time; {kept}.")
    if tuning.comparison:
        print_line(
            f"With records, the whole workload takes {_ratio(tuning.comparison)} of the default's time."
        )
    print_line(f"Records: {tuning.records}", "dim")
    print_line()
