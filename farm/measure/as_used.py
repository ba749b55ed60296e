"""One process that calls a model as an application would: paced, with copies, or for a long time."""

from __future__ import annotations

import math
import statistics
import time
from dataclasses import replace

from farm.core.result import Process, Window
from farm.core.telemetry import Telemetry
from farm.core.workload import Usage
from farm.measure.loaded import Loaded
from farm.measure.sample import (
    MAX_SAMPLES,
    SAMPLING_SECONDS,
    Poll,
    batches,
    begin,
    concluded,
    observed,
    settle,
    warm_up,
)
from farm.measure.tasks import Measured, TimingTask

PACED_SECONDS = 1.0
"""Of each process. With the usual five, that gives a 99th percentile from 20 Hz on."""
MOST_CALLS = 1000
FEWEST_WINDOWS, MOST_WINDOWS = 10, 240
WINDOW_SECONDS = 2.0
"""Long beside the poll that follows it, during which the device rests."""
MOST_WINDOW_SAMPLES = 100_000


def applies(usage: Usage, program: Loaded) -> bool:
    return bool(usage.rate_hz or usage.duration_seconds or (usage.copies and program.on_gpu))


def sample(program: Loaded, task: TimingTask, poll: Poll) -> Measured:
    usage, first = task.usage, begin(program, task)
    error = (
        program.verify()
    )  # In every process, and now, so that a wrong result does not wait for a duration.
    program.restore_each_call()
    program.record()
    call_seconds = estimate = settle(program, task)
    if usage.copies and program.on_gpu:
        program.copy_each_call()
    if not usage.rate_hz:  # Paced calls get the clock that the governor gives them.
        call_seconds = warm_up(program, call_seconds)
    if usage.duration_seconds:
        process = observed(program, lambda: _sustained(program, usage, call_seconds, poll), poll, None)
    else:
        seconds = PACED_SECONDS if usage.rate_hz else SAMPLING_SECONDS
        calls = min(max(_calls_in(seconds, usage, call_seconds), 2), MOST_CALLS)
        process = observed(program, lambda: program.time_on_host(calls, usage.rate_hz), poll, calls)
    return concluded(program, task, process, first, estimate, error)


def _calls_in(seconds: float, usage: Usage, call_seconds: float) -> int:
    return max(1, round(seconds / max(call_seconds, 1 / usage.rate_hz if usage.rate_hz else 1e-9)))


def _sustained(program: Loaded, usage: Usage, call_seconds: float, poll: Poll) -> Process:
    assert usage.duration_seconds
    count = min(max(usage.duration_seconds / WINDOW_SECONDS, FEWEST_WINDOWS), MOST_WINDOWS)
    on_host = usage.rate_hz or (usage.copies and program.on_gpu)
    batch = 1 if on_host else batches(call_seconds, on_gpu=program.on_gpu)[0]
    samples: list[float] = []
    windows: list[Window] = []
    missed, start = 0, time.monotonic()
    while (left := usage.duration_seconds - (time.monotonic() - start)) > 0 or not windows:
        wanted = _calls_in(min(usage.duration_seconds / count, left), usage, call_seconds * batch)
        wanted = min(wanted, MOST_WINDOW_SAMPLES)
        part = (
            program.time_on_host(wanted, usage.rate_hz) if on_host else Process(program.time(batch, wanted))
        )
        call_seconds, end = statistics.median(part.samples_seconds), time.monotonic() - start
        windows.append(_with_readings(Window(end, call_seconds, wanted * batch), poll(False), program.on_gpu))
        samples += part.samples_seconds[:: math.ceil(wanted / MAX_SAMPLES)]
        missed += part.missed_deadlines or 0
    return Process(
        tuple(samples), batch, missed_deadlines=missed if usage.rate_hz else None, windows=tuple(windows)
    )


def _with_readings(window: Window, readings: Telemetry | None, on_gpu: bool) -> Window:
    if readings is None:
        return window
    clocks = (
        hertz
        for name, hertz in readings.frequency_hertz.items()
        if name.startswith("cpu") != on_gpu and not name.endswith("/memory")
    )
    return replace(
        window,
        temperature_celsius=max(readings.temperature_celsius.values(), default=None),
        frequency_hertz=max(clocks, default=None),
        throttled=bool(readings.throttled),
    )
