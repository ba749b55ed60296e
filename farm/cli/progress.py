"""Progress on stderr: a live display in a terminal, plain lines elsewhere."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from farm.core import wording
from farm.core.errors import Status
from farm.core.runs.job import Progress
from farm.results.analysis.conditions import marks

if TYPE_CHECKING:
    from rich.status import Status as LiveStatus

MOST_ACTIVITIES = 8
_BAR_SECONDS = 10.0


def interactive() -> bool:
    return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


def note(text: str) -> None:
    for line in text.splitlines():
        print(wording.printable(line), file=sys.stderr, flush=True)


class Display:
    def __init__(self) -> None:
        self._status: LiveStatus | None = None
        self._said: dict[str, tuple[str, float]] = {}

    @contextlib.contextmanager
    def live(self, first: str) -> Iterator[Display]:
        if not interactive():
            note(first)
            yield self
            return
        from rich.console import Console

        self._status = Console(stderr=True, markup=False, emoji=False, highlight=False).status("")
        self.show(first)
        with self._status:
            yield self

    def show(self, headline: str, details: Sequence[str] = ()) -> None:
        """Replaces what was shown before. Only a terminal can do that."""
        if self._status:
            from rich.text import Text

            self._status.update(Text("\n  ".join(map(wording.printable, (headline, *details)))))

    def say(self, line: str) -> None:
        if self._status:
            self._status.console.print(wording.printable(line), soft_wrap=True)
        else:
            note(line)

    def on_run(self, progress: Progress) -> None:
        first = progress.done - len(progress.new_results) + 1
        for number, result in enumerate(progress.new_results, first):
            timing = wording.marked(wording.duration(result.median_seconds), marks(result))
            outcome = {Status.OK: timing, Status.MISSED_LIMIT: f"{timing}, but it misses a limit"}.get(
                result.status, result.status
            )
            job = wording.with_parameters(
                f"{result.device} {result.workload} ({wording.variant_title(result.variant)})",
                result.parameters,
            )
            self.say(f"[{number}/{progress.jobs}] {job}: {outcome}")
        lines = [f"{device}: {activity}" for device, activity in progress.activities.items()]
        if len(lines) > MOST_ACTIVITIES:
            lines[MOST_ACTIVITIES:] = [f"and {len(lines) - MOST_ACTIVITIES} more devices"]
        self.show(f"Run {progress.run}: {progress.done} of {progress.jobs} jobs done", lines)
        for device, activity in progress.activities.items():
            if not self._status and not activity.startswith("timing"):
                self._say_once(device, activity)

    def _say_once(self, device: str, activity: str) -> None:
        """A bar is drawn again only now and then, so that a log is not filled with it."""
        before, said_at = self._said.get(device, ("", 0.0))
        is_new = activity.partition(" [")[0] != before.partition(" [")[0]
        if activity != before and (is_new or time.monotonic() - said_at > _BAR_SECONDS):
            self._said[device] = activity, time.monotonic()
            note(f"{device}: {activity}")
