"""Calls that follow each other at once, in a short process.

A job's first process checks more than the others, but only after its samples, so that all are timed alike.
"""

from farm.core.runs.result import Process
from farm.measure.sample import SAMPLING_SECONDS, SLOW_SECONDS, Timing, batches
from farm.measure.scenarios.scenario import Scenario
from farm.measure.tasks import Measured


class BackToBack(Scenario):
    def take(self, timing: Timing, call_seconds: float) -> Process:
        task, on_gpu, warm = timing.task, timing.program.on_gpu, timing.warm_up(call_seconds)
        if self.copies and on_gpu:
            return timing.on_host(SAMPLING_SECONDS / max(warm, 1e-9))
        seconds = task.sampling_seconds or SAMPLING_SECONDS
        return timing.on_device(
            *batches(task.call_seconds or warm, seconds, bool(task.cold_cache_bytes), on_gpu)
        )

    def measure(self, timing: Timing) -> Measured:
        program, task = timing.program, timing.task
        if self.copies and program.on_gpu:
            return super().measure(timing)
        if (task.call_seconds or 0) >= SLOW_SECONDS:
            # An earlier process verified its first call. The timer's own warm-up saves a slow one here.
            program.pin_threads(before_any_call=True)
            program.restore_each_call()
            return timing.verified(timing.on_device(1, 1))
        first = timing.begin()
        if task.batches:
            error, (calls, samples) = program.verify(), task.batches
            return timing.verified(Process(program.time(calls, samples), calls), error)
        if task.call_seconds is None or not program.on_gpu:  # A GPU's would be fetched for nothing.
            program.keep_first_outputs()
        program.restore_each_call()
        if task.call_seconds is None and first >= SLOW_SECONDS:
            if not program.session.has_time(3 * first):
                return Measured(first, None, program.verify(first=True), accuracy=timing.accuracy())
            process = timing.on_device(1, 1)
            if process.samples_seconds[0] >= SAMPLING_SECONDS:
                return self.concluded(timing, process, first, first, program.verify(first=True))
        process = self.take(timing, estimate := timing.settle())
        error = program.verify(first=True) if task.call_seconds is None else None
        return self.concluded(timing, process, first, estimate, error)
