"""How a process is sampled, on a program that only notes what it is asked."""

import time
from unittest import mock

from farm.core.telemetry import Telemetry
from farm.measure import sample
from farm.measure.session import Loaded
from farm.measure.tasks import TimingTask

CALL_SECONDS = 50e-6


def sampled(on_gpu, poll=lambda opening: None):
    """The process, and for how long the program worked before its samples."""
    work = []

    def timed(calls, samples, flush_bytes=0):
        work.append(calls * samples * CALL_SECONDS)
        return (CALL_SECONDS,) * samples

    program = mock.create_autospec(Loaded, instance=True)
    program.configure_mock(on_gpu=on_gpu, time=timed, bytes_uploaded=0, core=None)
    program.cpu_seconds.return_value = program.verify_after_timing.return_value = None
    with mock.patch.object(time, "monotonic", lambda: sum(work)):
        return sample.sample(program, TimingTask(CALL_SECONDS), poll).process, sum(work[:-1])


def test_a_gpu_is_warmed_up_and_its_samples_outlast_its_latency():
    process, warm_up_seconds = sampled(on_gpu=True)
    assert warm_up_seconds >= 0.3 and process.calls_per_sample == 80
    process, warm_up_seconds = sampled(on_gpu=False)
    assert warm_up_seconds == 0 and process.calls_per_sample == 2


def test_an_over_current_event_during_the_samples_is_throttling():
    process, _ = sampled(True, lambda opening: Telemetry(overcurrent_events=7 if opening else 8))
    assert (process.after.throttled, process.after.throttle_reasons) == (True, ("over-current",))
    process, _ = sampled(True, lambda opening: Telemetry(overcurrent_events=7))
    assert not process.after.throttled
