"""Warnings about what disturbed a timing, each with the number and what to do."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from farm.core.result import Result
from farm.results.conditions import readings
from farm.results.figures import process_medians, spread
from farm.results.wording import counted, duration

NOISY_SPREAD = 0.05
BUSY_CORES = 0.5
STEADY_GOVERNORS = ("performance", "userspace")


def timing_warnings(result: Result) -> tuple[str, ...]:
    if not result.processes:
        return ()
    checks = (_noise, _other_load, _governor, _throttling, _niceness)
    return tuple(warning for check in checks if (warning := check(result)))


def _noise(result: Result) -> str | None:
    return noise_warning(process_medians(result.processes))


def noise_warning(medians: Sequence[float]) -> str | None:
    scatter = spread(medians)
    if scatter is None or scatter <= NOISY_SPREAD:
        return None
    return (
        f"noisy: the {len(medians)} processes spread by {scatter:.0%}, from {duration(min(medians))} to "
        f"{duration(max(medians))}. Quieten the device, pin `cores`, or sample for longer."
    )


def _other_load(result: Result) -> str | None:
    loads = [p.other_load_cores for p in result.processes if p.other_load_cores is not None]
    if not loads or (load := statistics.median(loads)) < BUSY_CORES:
        return None
    return f"other programs kept {load:.1f} cores busy. Stop them, or set `cores` to ones they do not use."


def _governor(result: Result) -> str | None:
    polls = readings(result)
    saving = {
        sensor: governor
        for reading in polls
        for sensor, governor in reading.governors.items()
        if governor not in STEADY_GOVERNORS and sensor not in reading.fixed_clocks
    }
    if not saving:
        return None
    clocks = [hertz / 1e6 for poll in polls for name, hertz in poll.frequency_hertz.items() if name in saving]
    seen = f", seen at {min(clocks):.0f} to {max(clocks):.0f} MHz" if clocks else ""
    return (
        f"power-saving governor ({', '.join(sorted(set(saving.values())))}) on "
        f"{counted(len(saving), 'clock')}{seen}. Set it to `performance`: `cpupower frequency-set -g "
        "performance` for a CPU, /sys/class/devfreq/*/governor for a GPU, `jetson_clocks` on a Jetson."
    )


def _throttling(result: Result) -> str | None:
    if result.duration_seconds:  # It is then part of what was measured.
        return None
    kept = sum(any(poll and poll.throttled for poll in (p.before, p.after)) for p in result.processes)
    if not kept and not result.retaken:
        return None
    polls = readings(result)
    causes = sorted({reason for poll in polls if poll.throttled for reason in poll.throttle_reasons})
    if temperatures := [celsius for poll in polls for celsius in poll.temperature_celsius.values()]:
        causes.append(f"up to {max(temperatures):.0f} °C")
    why = f" ({', '.join(causes)})" if causes else ""
    return (
        f"throttled{why} during {kept} of the {len(result.processes)} processes kept, and "
        f"{result.retaken} more that were retaken. Improve the device's cooling or power supply."
    )


def _niceness(result: Result) -> str | None:
    if result.niceness is None or result.niceness <= 0:
        return None
    return (
        f"ran at niceness {result.niceness}, so any other program came first. "
        "Start the farm, or the device's sshd, without `nice`."
    )
