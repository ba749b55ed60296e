"""What all scenarios share: their checks before and after the samples, and what a job asks of them."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, replace

from farm.core.errors import InputError
from farm.core.runs.job import RunOptions
from farm.core.runs.result import Process, Stopped
from farm.measure import repeats
from farm.measure.sample import Timing
from farm.measure.scenarios import further_inputs
from farm.measure.tasks import Measured


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """Its fields are its settings. A result has a field of each one's name."""

    copies: bool = False
    """Whether each call on a GPU includes sending the inputs and fetching the outputs."""
    retakes_throttled = True
    complete = Stopped.PROCESSES
    """Why sampling is said to have ended once all the processes that were asked for are taken."""

    @abstractmethod
    def take(self, timing: Timing, call_seconds: float) -> Process:
        """Take the samples of a model that is ready for them, and whose calls take about this long."""

    @property
    def parameters(self) -> dict[str, str]:
        """They join a result's own, so that it shares no series with one that was timed in another way."""
        given = ((name, value) for name, value in reversed(vars(self).items()) if value)
        return {name: "yes" if value is True else f"{value:g}" for name, value in given}

    def options(self, asked: RunOptions) -> RunOptions:
        """Return the options that a run takes in this scenario, or raise if they cannot go with it."""
        if self.parameters and asked.sampling.cold_cache:
            raise InputError("--cold-cache does not go with a rate, a duration or copies")
        return asked

    def measure(self, timing: Timing) -> Measured:
        program, first = timing.program, timing.begin()
        error = program.verify()  # Already now, so that a wrong result does not wait for a duration.
        program.restore_each_call()
        estimate = timing.settle()
        if self.copies and program.on_gpu:
            program.copy_each_call()
        return self.concluded(timing, self.take(timing, estimate), first, estimate, error)

    def concluded(
        self, timing: Timing, process: Process, first: float, warm: float, first_error: float | None
    ) -> Measured:
        """Verify after the samples. A job's first process also measures accuracy and looks for skipped work.

        `first` and `warm` are the seconds of the first call, and of a later one.
        """
        measured = timing.verified(process, first_error)
        if timing.task.call_seconds is None:
            timing.program.stop_copying()  # The copies would overwrite the further inputs.
            measured = replace(measured, accuracy=timing.accuracy())
            further = further_inputs.largest_error(timing, measured.call_seconds)
            errors = [error for error in (measured.max_abs_error, further) if error is not None]
            measured = replace(measured, max_abs_error=max(errors, default=None))
            repeats.check(timing.program, first, min(warm, *process.samples_seconds))
        return measured
