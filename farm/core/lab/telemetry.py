"""Sensor readings, in SI units. What a device cannot tell is absent, never zero."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Telemetry:
    """One poll. Each mapping goes from a sensor's name to its value."""

    temperature_celsius: Mapping[str, float] = field(default_factory=dict)
    temperature_limit_celsius: Mapping[str, float] = field(default_factory=dict)
    """Where a temperature sensor's hardware starts to throttle."""
    power_watts: Mapping[str, float] = field(default_factory=dict)
    frequency_hertz: Mapping[str, float] = field(default_factory=dict)
    utilization_ratio: Mapping[str, float] = field(default_factory=dict)
    energy_joules: Mapping[str, float] = field(default_factory=dict)
    """Counters that do not overlap, so their sum is the machine's."""
    energy_wrap_joules: Mapping[str, float] = field(default_factory=dict)
    """Where each energy counter starts again from zero."""
    throttled: bool | None = None
    throttle_reasons: tuple[str, ...] = ()
    governors: Mapping[str, str] = field(default_factory=dict)
    load_average: float | None = None
    cpu_busy_seconds: float | None = None
    """A counter: time that all cores together have spent working, or stolen by a hypervisor."""
    uptime_seconds: float | None = None
    memory_total_bytes: int | None = None
    memory_available_bytes: int | None = None
    fixed_clocks: tuple[str, ...] = ()
    """Those whose lowest and highest frequency are equal, whatever their governor is called."""
    power_mode: str | None = None
    """A Jetson's, by nvpmodel's number."""
    overcurrent_events: int | None = None
    """A counter. Each event halves a Jetson's clocks for a moment."""


def energy_between(before: Telemetry, after: Telemetry) -> float | None:
    """The joules that the machine's counters gained. None where a part of that is unknown."""
    if not before.energy_joules or before.energy_joules.keys() != after.energy_joules.keys():
        return None
    if after.uptime_seconds is not None and after.uptime_seconds < (before.uptime_seconds or 0):
        return None
    total = 0.0
    for name, start in before.energy_joules.items():
        gained = after.energy_joules[name] - start
        if gained < 0:
            gained += after.energy_wrap_joules.get(name, 0)
        if gained < 0:
            return None
        total += gained
    return total
