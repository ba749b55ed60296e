"""Times a record against the default rule. The best of many quick trials is often just the luckiest."""

from __future__ import annotations

import asyncio
import math
import statistics
from collections.abc import Sequence

from farm.core.artifact import LIBRARY, Artifact
from farm.measure.sample import batches
from farm.measure.tasks import TimingTask
from farm.results import ratios
from farm.tuning.outcome import RecordComparison
from farm.tuning.pool import Pool

PAIRS = 10
LEAST_GAIN = 0.02
_MISS = 0.01
_HOPELESS_PAIRS = 3
_PROCESS_SECONDS = 0.05


def summarise(steps_by_device: Sequence[Sequence[float]]) -> RecordComparison:
    """From each pair's log ratio. A record must win on every device, so the worst one speaks for all."""
    return max((RecordComparison(*ratios.paired(steps, _MISS)) for steps in steps_by_device), key=_upper_end)


def is_faster(comparison: RecordComparison) -> bool:
    return _upper_end(comparison) < 1 - LEAST_GAIN


def is_hopeless(steps: Sequence[float]) -> bool:
    """Whether the pairs so far make a win so unlikely that the rest can be saved."""
    return len(steps) >= _HOPELESS_PAIRS and statistics.median(steps) > 0


async def compare(
    pool: Pool, default: Artifact, tuned: Artifact, call_seconds: float, library: str = LIBRARY
) -> RecordComparison:
    """In pairs of fresh processes, each of which verifies its outputs."""
    pool.require_devices()
    counts = batches(call_seconds, _PROCESS_SECONDS)
    sides = [
        (-1, default, TimingTask(batches=counts)),
        (1, tuned, TimingTask(batches=counts, library=library)),
    ]

    async def on(device: str) -> list[float]:
        steps: list[float] = []
        for pair in range(PAIRS):
            step = 0.0
            for sign, artifact, task in sides[:: -1 if pair % 2 else 1]:
                seconds = (await pool.turn(device, artifact, task)).measured.call_seconds
                step += sign * math.log(max(seconds, 1e-9))
            steps.append(step)
            if is_hopeless(steps):
                break
        return steps

    timings = [asyncio.create_task(on(device)) for device in pool.devices]
    try:
        return summarise(await asyncio.gather(*timings))
    finally:
        for timing in timings:
            timing.cancel()


def _upper_end(comparison: RecordComparison) -> float:
    return comparison.interval[1] if comparison.interval else math.inf
