"""One process's share of a timing: verify, warm up, sample, and note the conditions."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable

from farm.core.result import Process
from farm.core.telemetry import Telemetry, energy_between
from farm.measure.session import Loaded
from farm.measure.tasks import Measured, TimingTask

SAMPLING_SECONDS = 0.2
"""A process's timings agree better with each other than with the next process's, so it stays short."""
SHORTEST_SAMPLE_SECONDS = 100e-6
"""Quicker calls are timed in batches, or the clock and the synchronisation would be what is measured."""
MAX_CALLS_PER_SAMPLE = 256
"""An unbounded queue of empty kernels can exhaust a GPU driver."""
MAX_SAMPLES = 100
MAX_COLD_SAMPLES = 10
SLOW_SECONDS = 0.3

Poll = Callable[[], Telemetry | None]


def batches(call_seconds: float, seconds: float = SAMPLING_SECONDS, cold: bool = False) -> tuple[int, int]:
    """Calls a sample, and samples."""
    call_seconds = max(call_seconds, 1e-9)
    calls = 1 if cold else min(math.ceil(SHORTEST_SAMPLE_SECONDS / call_seconds), MAX_CALLS_PER_SAMPLE)
    samples = round(seconds / (calls * call_seconds))
    return calls, max(1, min(samples, MAX_COLD_SAMPLES if cold else MAX_SAMPLES))


def sample(program: Loaded, task: TimingTask, poll: Poll) -> Measured:
    estimate = task.call_seconds
    if estimate is not None and estimate >= SLOW_SECONDS:
        # An earlier process verified it. The timer's own warm-up saves a third slow call here, and
        # the timed call's output is checked, unless calls pile up in it.
        program.pin_threads(before_any_call=True)
        process = _observed(program, 1, 1, task, poll)
        return _measured(program, process, None if program.artifact.updated else program.verify())

    first = program.call()
    error = program.verify()
    program.pin_threads()
    if task.batches:
        calls, samples = task.batches
        return _measured(program, Process(program.time(calls, samples), calls), error)
    if estimate is None:
        if first >= SLOW_SECONDS:
            if program.deadline - time.monotonic() < 3 * first:
                return Measured(first, None, error, program.bytes_uploaded)
            process = _observed(program, 1, 1, task, poll)
            if process.samples_seconds[0] >= SAMPLING_SECONDS:
                return _measured(program, process, error)
        # The first call also starts threads and, on a GPU, compiles kernels.
        estimate = min(program.time(1, 3 if first < SAMPLING_SECONDS / 4 else 1))
    calls, samples = batches(estimate, cold=bool(task.cold_cache_bytes))
    return _measured(program, _observed(program, calls, samples, task, poll), error)


def _measured(program: Loaded, process: Process, error: float | None) -> Measured:
    return Measured(statistics.median(process.samples_seconds), process, error, program.bytes_uploaded)


def _observed(program: Loaded, calls: int, samples: int, task: TimingTask, poll: Poll) -> Process:
    """Telemetry is read just before and after the samples, never during them."""
    before, used_before = poll(), program.cpu_seconds()
    seconds = program.time(calls, samples, task.cold_cache_bytes)
    after, used_after = poll(), program.cpu_seconds()
    if before is None or after is None or used_before is None or used_after is None:
        return Process(seconds, calls, before=before, after=after)
    energy = None if task.cold_cache_bytes else energy_between(before, after)
    # A counter moves in steps, and also counts the polls, so a short window says nothing.
    long_enough = sum(seconds) * calls >= SAMPLING_SECONDS / 2
    return Process(
        seconds,
        calls,
        before=before,
        after=after,
        energy_per_call_joules=energy / (calls * samples + 1) if energy and long_enough else None,
        other_load_cores=_other_load(before, after, used_after - used_before) if long_enough else None,
    )


def _other_load(before: Telemetry, after: Telemetry, own_seconds: float) -> float | None:
    if before.cpu_busy_seconds is None or after.cpu_busy_seconds is None:
        return None
    if before.uptime_seconds is None or after.uptime_seconds is None:
        return None
    elapsed = after.uptime_seconds - before.uptime_seconds
    others = after.cpu_busy_seconds - before.cpu_busy_seconds - own_seconds
    return max(0.0, others / elapsed) if elapsed > 0 else None
