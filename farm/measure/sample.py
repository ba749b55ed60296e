"""One process's share of a timing: call, warm up, sample, verify, and note the conditions.

A job's first process checks more than the others, but only after its samples, so that all are timed alike.
"""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import replace

from farm.core.result import Process
from farm.core.telemetry import Telemetry, energy_between
from farm.measure import over_data, repeats
from farm.measure.loaded import Loaded
from farm.measure.tasks import Measured, TimingTask

SAMPLING_SECONDS = 0.2
"""A process's timings agree better with each other than with the next process's, so it stays short."""
SHORTEST_SAMPLE_SECONDS = 100e-6
"""Quicker calls are timed in batches, or the clock and the synchronisation would be what is measured."""
SHORTEST_GPU_SAMPLE_SECONDS = 4e-3
"""Waking a Mali and waiting for it takes up to 0.3 ms."""
GPU_WARM_UP_SECONDS = 0.3
"""A GPU's governor raises its clock only after this much work."""
MAX_CALLS_PER_SAMPLE = 256
"""An unbounded queue of empty kernels can exhaust a GPU driver."""
MAX_SAMPLES = 100
MAX_COLD_SAMPLES = 10
SLOW_SECONDS = 0.3
QUICK_SECONDS = 2e-3
"""Below this, one call says too little about the next."""
SHORTEST_RESTORED_SECONDS = 2e-6
"""Calls whose arguments are restored are timed one by one, and the clock would show in quicker ones."""

Poll = Callable[[bool], Telemetry | None]
"""Is told whether the samples are still to come."""


def batches(
    call_seconds: float, seconds: float = SAMPLING_SECONDS, cold: bool = False, on_gpu: bool = False
) -> tuple[int, int]:
    """Return how many calls make a sample, and how many samples fill the `seconds`."""
    call_seconds = max(call_seconds, 1e-9)
    shortest = SHORTEST_GPU_SAMPLE_SECONDS if on_gpu else SHORTEST_SAMPLE_SECONDS
    calls = 1 if cold else min(math.ceil(shortest / call_seconds), MAX_CALLS_PER_SAMPLE)
    samples = round(seconds / (calls * call_seconds))
    return calls, max(1, min(samples, MAX_COLD_SAMPLES if cold else MAX_SAMPLES))


def sample(program: Loaded, task: TimingTask, poll: Poll) -> Measured:
    if (task.call_seconds or 0) >= SLOW_SECONDS:
        # An earlier process verified its first call. The timer's own warm-up saves a slow one here.
        program.pin_threads(before_any_call=True)
        program.restore_each_call()
        return verified(program, _observed(program, 1, 1, task, poll))
    first = begin(program, task)
    if task.batches:
        error, (calls, samples) = program.verify(), task.batches
        return verified(program, Process(program.time(calls, samples), calls), error)
    if task.call_seconds is None or not program.on_gpu:  # A GPU's would be fetched for nothing.
        program.keep_first_outputs()
    program.restore_each_call()
    if task.call_seconds is None and first >= SLOW_SECONDS:
        reference = program.artifact.reference
        if not program.session.has_time((3 + (reference.samples if reference else 0)) * first):
            error = program.verify(first=True)
            return Measured(first, None, error, accuracy=over_data.accuracy(program))
        process = _observed(program, 1, 1, task, poll)
        if process.samples_seconds[0] >= SAMPLING_SECONDS:
            return concluded(program, task, process, first, first, program.verify(first=True))
    program.record()
    estimate = settle(program, task)
    warm = warm_up(program, estimate)
    seconds = task.sampling_seconds or SAMPLING_SECONDS
    plan = batches(task.call_seconds or warm, seconds, bool(task.cold_cache_bytes), program.on_gpu)
    process = _observed(program, *plan, task, poll)
    error = program.verify(first=True) if task.call_seconds is None else None
    return concluded(program, task, process, first, estimate, error)


def begin(program: Loaded, task: TimingTask) -> float:
    """Make the first call, pin the threads that it started, and return how long it took."""
    seconds = program.first_call()
    program.meter.note_first_call(seconds)
    program.retire_outputs()
    program.pin_threads()
    program.pin_lone_thread(task.core)
    return seconds


def settle(program: Loaded, task: TimingTask) -> float:
    """Return about how long a call takes. The first also started threads and, on a GPU, compiled kernels."""
    seconds = program.call() if program.session.has_agent else min(program.time(1, 1))
    if seconds < QUICK_SECONDS:
        seconds = min(program.time(1, 3))
    shortest = SHORTEST_GPU_SAMPLE_SECONDS if program.on_gpu else SHORTEST_RESTORED_SECONDS
    if program.restores and (task.call_seconds or seconds) < shortest:
        program.stop_copying()
        program.restores = False
    return seconds


def warm_up(program: Loaded, call_seconds: float) -> float:
    """Keep a GPU busy, and return what a call takes by then, without the wait that a lone call includes."""
    end = time.monotonic() + GPU_WARM_UP_SECONDS
    while program.on_gpu and call_seconds < SLOW_SECONDS and time.monotonic() < end:
        call_seconds = min(program.time(*batches(call_seconds, GPU_WARM_UP_SECONDS / 4, on_gpu=True)))
    return call_seconds


def verified(program: Loaded, process: Process, first_error: float | None = None) -> Measured:
    seconds = statistics.median(process.samples_seconds)
    errors = [error for error in (first_error, program.verify_after_timing(seconds)) if error is not None]
    return Measured(seconds, process, max(errors, default=None), core=program.core)


def concluded(
    program: Loaded,
    task: TimingTask,
    process: Process,
    first_call_seconds: float,
    warm_seconds: float,
    first_error: float | None,
) -> Measured:
    """Verify after the samples. A job's first process also measures accuracy and looks for skipped work."""
    measured = verified(program, process, first_error)
    if task.call_seconds is None:
        program.stop_copying()  # The copies would overwrite the samples that accuracy is measured on.
        measured = replace(measured, accuracy=over_data.accuracy(program))
        repeats.check(program, first_call_seconds, min(warm_seconds, *process.samples_seconds))
    return measured


def _observed(program: Loaded, calls: int, samples: int, task: TimingTask, poll: Poll) -> Process:
    def take() -> Process:
        return Process(program.time(calls, samples, task.cold_cache_bytes), calls)

    return observed(program, take, poll, None if task.cold_cache_bytes else calls * samples + 1)


def observed(program: Loaded, take: Callable[[], Process], poll: Poll, all_calls: int | None) -> Process:
    """Telemetry is read just before and after the samples. `all_calls` are those that share the energy."""
    before, used_before = poll(True), program.session.ask_agent("farm.cpu_seconds")
    process = take()
    after, used_after = poll(False), program.session.ask_agent("farm.cpu_seconds")
    if before and after and (after.overcurrent_events or 0) > (before.overcurrent_events or 0):
        after = replace(after, throttled=True, throttle_reasons=(*after.throttle_reasons, "over-current"))
    if before is None or after is None or used_before is None or used_after is None:
        return replace(process, before=before, after=after)
    energy = energy_between(before, after)
    # A counter moves in steps, and also counts the polls, so a short window says nothing.
    long_enough = sum(process.samples_seconds) * process.calls_per_sample >= SAMPLING_SECONDS / 2
    return replace(
        process,
        before=before,
        after=after,
        energy_per_call_joules=energy / all_calls
        if energy and all_calls and long_enough and not program.restores
        else None,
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
