"""The steps of one process's timing, from which scenarios are made: call, warm up, sample and verify."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from farm.core.lab.telemetry import Telemetry, energy_between
from farm.core.runs.result import Accuracy, Process
from farm.measure.accuracy import accuracy
from farm.measure.tasks import Measured, TimingTask

if TYPE_CHECKING:
    from farm.measure.loaded import Loaded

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
MAX_HOST_CALLS = 1000
SLOW_SECONDS = 0.3
QUICK_SECONDS = 2e-3
"""Below this, one call says too little about the next."""
SHORTEST_RESTORED_SECONDS = 2e-6
"""Calls whose arguments are restored are timed one by one, and the clock would show in quicker ones."""

Poll = Callable[[bool], Telemetry | None]
"""It is told whether the samples are still to come."""


def batches(
    call_seconds: float, seconds: float = SAMPLING_SECONDS, cold: bool = False, on_gpu: bool = False
) -> tuple[int, int]:
    """Return how many calls make a sample, and how many samples fill the `seconds`."""
    call_seconds = max(call_seconds, 1e-9)
    shortest = SHORTEST_GPU_SAMPLE_SECONDS if on_gpu else SHORTEST_SAMPLE_SECONDS
    calls = 1 if cold else min(math.ceil(shortest / call_seconds), MAX_CALLS_PER_SAMPLE)
    samples = round(seconds / (calls * call_seconds))
    return calls, max(1, min(samples, MAX_COLD_SAMPLES if cold else MAX_SAMPLES))


@dataclass(frozen=True)
class Timing:
    program: Loaded
    task: TimingTask
    poll: Poll

    def begin(self) -> float:
        """Make the first call, pin the threads that it started, and return how long it took."""
        seconds = self.program.first_call()
        self.program.meter.note_first_call(seconds)
        self.program.retire_outputs()
        self.program.pin_threads()
        self.program.pin_lone_thread(self.task.core)
        return seconds

    def settle(self, record: bool = True) -> float:
        """Return about how long a call takes. The first also started threads, or compiled a GPU's kernels."""
        program = self.program
        if record:
            program.record()
        seconds = program.call() if program.session.has_agent else min(program.time(1, 1))
        if seconds < QUICK_SECONDS:
            seconds = min(program.time(1, 3))
        shortest = SHORTEST_GPU_SAMPLE_SECONDS if program.on_gpu else SHORTEST_RESTORED_SECONDS
        if program.restores and (self.task.call_seconds or seconds) < shortest:
            program.stop_copying()
            program.restores = False
        return seconds

    def warm_up(self, seconds: float) -> float:
        """Keep a GPU busy, and return what a call takes by then, without the wait that a lone one has."""
        end = time.monotonic() + GPU_WARM_UP_SECONDS
        while self.program.on_gpu and seconds < SLOW_SECONDS and time.monotonic() < end:
            seconds = min(self.program.time(*batches(seconds, GPU_WARM_UP_SECONDS / 4, on_gpu=True)))
        return seconds

    def on_device(self, calls: int, samples: int) -> Process:
        """Take samples of this many calls each, by the device's clock."""
        flush = self.task.cold_cache_bytes
        all_calls = None if flush else calls * samples + 1
        return self.observed(lambda: Process(self.program.time(calls, samples, flush), calls), all_calls)

    def on_host(self, wanted: float, rate_hz: float | None = None) -> Process:
        """Time about this many calls, each as an application sees it."""
        calls = min(max(round(wanted), 2), MAX_HOST_CALLS)
        return self.observed(lambda: self.program.time_on_host(calls, rate_hz), calls)

    def accuracy(self) -> Accuracy | None:
        """Return how near the outputs that were verified last are to their reference."""
        program, reference = self.program, self.program.artifact.reference
        if reference is None or not program.verified_outputs:
            return None
        return accuracy(program.verified_outputs, program.expected, reference.is_network)

    def observed(self, take: Callable[[], Process], all_calls: int | None) -> Process:
        """Read the telemetry just before and after the samples. `all_calls` share the energy."""
        before, used_before = self.poll(True), self.program.session.ask_agent("farm.cpu_seconds")
        process = take()
        after, used_after = self.poll(False), self.program.session.ask_agent("farm.cpu_seconds")
        if before and after and (after.overcurrent_events or 0) > (before.overcurrent_events or 0):
            after = replace(after, throttled=True, throttle_reasons=(*after.throttle_reasons, "over-current"))
        process = replace(process, before=before, after=after)
        # A counter moves in steps, and also counts the polls, so a short window says nothing.
        long_enough = sum(process.samples_seconds) * process.calls_per_sample >= SAMPLING_SECONDS / 2
        if before is None or after is None or used_before is None or not long_enough:
            return process
        if (energy := energy_between(before, after)) and all_calls and not self.program.restores:
            process = replace(process, energy_per_call_joules=energy / all_calls)
        return replace(process, other_load_cores=_other_load(before, after, used_after - used_before))

    def verified(self, process: Process, first_error: float | None = None) -> Measured:
        seconds = statistics.median(process.samples_seconds)
        errors = [
            each for each in (first_error, self.program.verify_after_timing(seconds)) if each is not None
        ]
        return Measured(seconds, process, max(errors, default=None), core=self.program.core)


def _other_load(before: Telemetry, after: Telemetry, own_seconds: float) -> float | None:
    if before.cpu_busy_seconds is None or after.cpu_busy_seconds is None:
        return None
    if before.uptime_seconds is None or after.uptime_seconds is None:
        return None
    elapsed = after.uptime_seconds - before.uptime_seconds
    others = after.cpu_busy_seconds - before.cpu_busy_seconds - own_seconds
    return max(0.0, others / elapsed) if elapsed > 0 else None
