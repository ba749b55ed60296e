"""Calls that start at a fixed rate. They are not warmed up, so they get the clock that the governor gives."""

from dataclasses import dataclass

from farm.core.runs.result import Process
from farm.measure.sample import Timing
from farm.measure.scenarios.scenario import Scenario

PACED_SECONDS = 1.0
"""Each process takes this long. With the usual five, that gives a 99th percentile from 20 Hz on."""


@dataclass(frozen=True)
class Paced(Scenario):
    rate_hz: float

    def take(self, timing: Timing, call_seconds: float) -> Process:
        return timing.on_host(PACED_SECONDS / max(call_seconds, 1 / self.rate_hz), self.rate_hz)
