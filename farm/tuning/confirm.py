"""Times a record against the default rule. The best of many quick trials is often just the luckiest."""

from __future__ import annotations

import asyncio
import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from farm.core.errors import Unreachable
from farm.core.runs.artifact import LIBRARY
from farm.jobs.rotation import Side, rotate
from farm.jobs.session import Deployment, DeviceSession
from farm.measure.sample import batches
from farm.measure.tasks import TimingTask
from farm.results.analysis import ratios
from farm.tuning.outcome import RecordComparison
from farm.tuning.pool import Pool

PAIRS = 10
MODEL_PAIRS = 80
"""For the rules' options, whose gains are a few percent of a whole model."""
LEAST_GAIN = 0.02
_MISS = 0.01
_HOPELESS_PAIRS = 3
_MOST_ROUNDS_A_PAIR = 2
_PROCESS_SECONDS = 0.05


def summarise(steps_by_device: Sequence[Sequence[float]]) -> RecordComparison:
    """From each pair's log ratio. A record must win on every device, so the worst one speaks for all."""
    return max((RecordComparison(*ratios.paired(steps, _MISS)) for steps in steps_by_device), key=_upper_end)


def is_faster(comparison: RecordComparison) -> bool:
    return _upper_end(comparison) < 1 - LEAST_GAIN


def is_hopeless(steps: Sequence[float], pairs: int | None = None) -> bool:
    """Whether the pairs so far make a win so unlikely that the rest can be saved."""
    return len(steps) >= max(_HOPELESS_PAIRS, (pairs or PAIRS) // 4) and statistics.median(steps) > 0


async def compare(
    pool: Pool,
    default: Deployment,
    tuned: Deployment,
    call_seconds: float,
    library: str = LIBRARY,
    pairs: int | None = None,
) -> RecordComparison:
    """In pairs of fresh processes, each of which verifies its outputs."""
    counts = batches(call_seconds, _PROCESS_SECONDS)

    async def on(session: DeviceSession) -> list[float] | None:
        first = Side("the default rule", replace(default), lambda: TimingTask(batches=counts))
        second = Side("a record", replace(tuned), lambda: TimingTask(batches=counts, library=library))
        try:
            return await _steps(session, first, second, pairs or PAIRS)
        except Unreachable:
            if session.lost:
                return None
            raise
        finally:
            session.release()

    timings = [asyncio.create_task(on(session)) for session in pool.sessions]
    try:
        found = [steps for steps in await asyncio.gather(*timings) if steps]
    finally:
        for timing in timings:
            timing.cancel()
    pool.require_devices()
    return summarise(found)


async def _steps(session: DeviceSession, first: Side, second: Side, pairs: int) -> list[float]:
    """The log ratio of each pair."""
    steps: list[float] = []
    async for side in rotate(session, [first, second]):
        if side.error:
            raise side.error
        before, after = (
            {
                turn: math.log(max(outcome.measured.call_seconds, 1e-9))
                for turn, outcome in each.outcomes.items()
            }
            for each in (first, second)
        )
        steps = [after[turn] - before[turn] for turn in before if turn in after]
        if len(steps) < pairs and len(before) == len(after) >= _MOST_ROUNDS_A_PAIR * pairs:
            # A server that is shared with others may never give two leases back to back.
            return [b - a for a, b in zip(before.values(), after.values(), strict=True)]
        first.done = second.done = len(steps) >= pairs or is_hopeless(steps, pairs)
    return steps


def _upper_end(comparison: RecordComparison) -> float:
    return comparison.interval[1] if comparison.interval else math.inf
