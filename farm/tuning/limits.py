"""How long a trial is timed, and how long it may take. Both follow the best time so far."""

from __future__ import annotations

import math
from dataclasses import dataclass

from farm.core.lab.device import Backend
from farm.measure.sample import MAX_CALLS_PER_SAMPLE

SAMPLE_SECONDS = 1e-3
SAMPLES = 3
SLOWEST = 10
"""A candidate this many times slower than the best is not worth waiting for."""
_UNTIMED_CALLS = 2  # One to verify, one to warm up.
_SLACK_SECONDS = 2.0
_GPU_SLACK_SECONDS = 15.0  # The driver compiles a kernel at its first call.


@dataclass
class Pace:
    """Of one kernel."""

    best_seconds: float
    lease_seconds: float
    """What a lease takes beside the calls: loading, and fetching the outputs."""
    backend: Backend
    fixed_batches: tuple[int, int] | None = None

    @property
    def batches(self) -> tuple[int, int]:
        """Calls a sample, and samples."""
        calls = min(math.ceil(SAMPLE_SECONDS / max(self.best_seconds, 1e-9)), MAX_CALLS_PER_SAMPLE)
        return self.fixed_batches or (calls, SAMPLES)

    @property
    def limit_seconds(self) -> float:
        slack = _SLACK_SECONDS if self.backend is Backend.CPU else _GPU_SLACK_SECONDS
        calls = math.prod(self.batches) + _UNTIMED_CALLS
        return round(slack + 3 * self.lease_seconds + SLOWEST * calls * self.best_seconds, 1)
