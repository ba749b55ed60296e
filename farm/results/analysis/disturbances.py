"""Warnings about what disturbed a timing, each with the number and what to do."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Sequence

from farm.core.runs.measurements.intervals import FEWEST_FOR_INTERVAL, process_medians
from farm.core.runs.result import Result
from farm.core.wording import counted, duration
from farm.results.analysis.conditions import readings
from farm.results.analysis.figures import spread

NOISY_SPREAD = 0.05
APART = 1.5
"""How many times slower than all of one group of processes those of the other must be, at their quickest."""
ALONE_APART = 2.0
"""The same for one slow process, which a busy moment gives easily, and which does not move the median."""
GAP_SPREADS = 4
"""The gap between groups is also this many times the spread within them."""
BUSY_CORES = 0.5
STEADY_GOVERNORS = ("performance", "userspace")
_STOP_THEM = "Stop them, or set `cores` to ones they do not use."
_SET_PERFORMANCE = (
    "Set it to `performance`: `cpupower frequency-set -g performance` for a CPU, "
    "/sys/class/devfreq/*/governor for a GPU, `jetson_clocks` on a Jetson."
)
_COOL_IT = "Improve the device's cooling or power supply."
_NO_NICE = "Start the farm, or the device's sshd, without `nice`."


def timing_warnings(result: Result) -> tuple[str, ...]:
    return tuple(general_warnings(result))


def general_warnings(result: Result) -> dict[str, str]:
    """Return each warning, and what it says without this job's figures."""
    checks = {
        _noise: "noisy: the processes disagree. Quieten the device, pin `cores`, or sample for longer.",
        _other_load: f"other programs kept cores busy. {_STOP_THEM}",
        _governor: f"power-saving governor. {_SET_PERFORMANCE}",
        _throttling: f"throttled. {_COOL_IT}",
        _niceness: f"ran at a positive niceness. {_NO_NICE}",
    }
    return {own: general for check, general in checks.items() if result.processes and (own := check(result))}


def _noise(result: Result) -> str | None:
    quickest = [min(process.samples_seconds) for process in result.processes]
    return noise_warning(process_medians(result.processes), quickest)


def noise_warning(medians: Sequence[float], quickest: Sequence[float] = ()) -> str | None:
    """Warn of processes that disagree. `quickest` holds each one's quickest sample, where that is known."""
    if groups := _groups(medians, quickest or medians):
        each = " and ".join(f"{len(group)} took {duration(statistics.median(group))}" for group in groups)
        return (
            f"the processes fall into groups far apart: {each}. The speed depends on where memory lies, or "
            "on what else the device was doing. Run it again on a quiet device, and if the groups remain, "
            "look at the kernel's strides and prefetches."
        )
    scatter = spread(medians)
    if scatter is None or scatter <= NOISY_SPREAD:
        return None
    return (
        f"noisy: the {len(medians)} processes spread by {scatter:.0%}, from {duration(min(medians))} to "
        f"{duration(max(medians))}. Quieten the device, pin `cores`, or sample for longer."
    )


def _groups(medians: Sequence[float], quickest: Sequence[float]) -> list[list[float]]:
    """Return the processes' medians in groups that wide gaps part, or nothing if there is no such gap.

    A spread ignores up to half of the processes, however far off. Noise leaves some of a process's samples
    quick, and scatters the medians instead of parting them.
    """
    if len(medians) < FEWEST_FOR_INTERVAL:
        return []
    ordered = sorted(zip(medians, quickest, strict=True))
    values = [median for median, _ in ordered]
    cuts = []
    for cut in range(1, len(values)):
        quick, slow = values[:cut], values[cut:]
        least = APART if len(slow) > 1 else ALONE_APART
        within = max(spread(quick) or 0.0, spread(slow) or 0.0)
        apart = statistics.median_low(sample for _, sample in ordered[cut:]) >= least * quick[-1]
        if apart and slow[0] >= least * quick[-1] and math.log(slow[0] / quick[-1]) >= GAP_SPREADS * within:
            cuts.append(cut)
    return [values[start:end] for start, end in itertools.pairwise([0, *cuts, len(values)])] if cuts else []


def _other_load(result: Result) -> str | None:
    loads = [p.other_load_cores for p in result.processes if p.other_load_cores is not None]
    if not loads or (load := statistics.median(loads)) < BUSY_CORES:
        return None
    return f"other programs kept {load:.1f} cores busy. {_STOP_THEM}"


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
        f"{counted(len(saving), 'clock')}{seen}. {_SET_PERFORMANCE}"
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
        f"{result.retaken} more that were retaken. {_COOL_IT}"
    )


def _niceness(result: Result) -> str | None:
    if result.niceness is None or result.niceness <= 0:
        return None
    return f"ran at niceness {result.niceness}, so any other program came first. {_NO_NICE}"
