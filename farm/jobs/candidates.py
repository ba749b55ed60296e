"""The variants that a search tries, and what their timings so far say about them."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterator

from farm.core.lab.device import Backend
from farm.core.runs.job import Search
from farm.core.runs.measurements.intervals import process_medians
from farm.core.runs.variant import Variant
from farm.core.runs.workload import Schedule
from farm.jobs.job_state import JobState
from farm.registry import Engine

_MARGINS = (1.3, 1.12, 1.05)
"""After one, two and more processes, how much slower than the leader a variant's best may be by chance."""


def variants(search: Search, backend: Backend) -> Iterator[Variant]:
    """Yield those that a search begins with. A GPU's code has no threads to choose."""
    counts = (search.threads if backend is Backend.CPU else ()) or (None,)
    for engine, settings in search.engines.items():
        schedules = search.schedules if engine == Engine.TVM else (Schedule.DEFAULT,)
        for schedule, compute, threads in itertools.product(schedules, search.computes, counts):
            yield Variant(schedule, engine, compute, None, threads, settings)


def times(state: JobState) -> list[float]:
    """Return each process's median, or else the one call that a lease had room for."""
    assert state.side
    return process_medians(state.processes) or [
        each.measured.call_seconds for each in state.side.outcomes.values()
    ]


def seconds(state: JobState) -> float:
    return statistics.median(times(state))


def could_beat(state: JobState, leader: JobState) -> bool:
    """A disturbance only ever slows a process, so a rival is judged by its quickest."""
    own = times(state)
    return min(own) <= seconds(leader) * _MARGINS[min(len(own), len(_MARGINS)) - 1]
