"""Which runs and results a listing shows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from farm.results.storage.documents import storable


@dataclass(frozen=True)
class RunFilter:
    """Each list holds names or globs, any of which may match. The times are those of a run's start."""

    devices: Sequence[str] = ()
    workloads: Sequence[str] = ()
    labels: Sequence[str] = ()
    since: float = 0.0
    until: float = math.inf
    commit: str = ""
    """The start of a commit's name."""

    def of_runs(self) -> tuple[str, list[object]]:
        """An SQL condition on `runs`, and its values."""
        labelled, values = _any("label", self.labels)
        if self.commit:
            labelled, values = f"{labelled} AND instr(git_commit, ?) = 1", [*values, storable(self.commit)]
        return f"started_at >= ? AND started_at < ? AND {labelled}", [self.since, self.until, *values]

    def of_results(self) -> tuple[str, list[object]]:
        (device, first), (workload, second) = _any("device", self.devices), _any("workload", self.workloads)
        return f"{device} AND {workload}", [*first, *second]


def _any(column: str, patterns: Sequence[str]) -> tuple[str, list[str]]:
    tests = " OR ".join(f"{column} = ? OR {column} GLOB ?" for _ in patterns)
    return f"({tests or 'TRUE'})", [storable(pattern) for pattern in patterns for _ in range(2)]
