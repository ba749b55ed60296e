"""Thermal zones, their limits, and whether the kernel is slowing a clock down to cool them."""

from __future__ import annotations

import re

from farm.core.lab.device import Device
from farm.core.lab.telemetry import Telemetry
from farm.devices.telemetry.conditions import HEAT
from farm.devices.telemetry.files import Files, celsius, present, unique

SCRIPT = """
for zone in sys/class/thermal/thermal_zone*; do
    first "$zone/type" "$zone/temp"
    for trip in "$zone"/trip_point_*_type; do
        first "$trip"
        case $line in passive|critical) first "${trip%type}temp" ;; esac
    done
done
for cooler in sys/class/thermal/cooling_device*; do
    read -r line <"$cooler/type" || continue
    case $line in *cpufreq*|*devfreq*|*-balanced) first "$cooler/type" "$cooler/cur_state" ;; esac
done
"""

# A Jetson's power chip has no thermometer: its zone always reads 50 or 100 °C.
_PLACEHOLDER = re.compile(r"pmic[-_]die", re.IGNORECASE)
_SLOWS_A_CLOCK = re.compile("cpufreq|devfreq|-balanced$")  # The last is a Jetson's.
# Lower trip points switch a governor on, or guard a laptop's case.
_LOWEST_LIMIT = 50


def read(files: Files, device: Device) -> Telemetry:
    temperatures: dict[str, float | None] = {}
    limits = {}
    for zone in files.find(r"sys/class/thermal/thermal_zone\d+(?=/)"):
        name = unique(files.text(f"{zone}/type") or zone.rpartition("/")[2], temperatures)
        if _PLACEHOLDER.match(name):
            continue
        temperatures[name] = celsius(files.number(f"{zone}/temp", 1000))
        if temperatures[name] is not None:
            limits[name] = _limit(files, zone)

    states = {
        files.text(f"{cooler}/type"): files.number(f"{cooler}/cur_state")
        for cooler in files.find(r"sys/class/thermal/cooling_device\d+(?=/)")
    }
    # Fans are cooling devices too, and a running fan slows nothing.
    clocks = {name: state for name, state in present(states).items() if _SLOWS_A_CLOCK.search(name)}
    reasons = tuple(f"{HEAT} ({name})" for name, state in clocks.items() if state > 0)
    return Telemetry(
        temperature_celsius=present(temperatures),
        temperature_limit_celsius=present(limits),
        throttled=bool(reasons) if clocks else None,
        throttle_reasons=reasons,
    )


def _limit(files: Files, zone: str) -> float | None:
    """The highest passive trip point, since a lower one often only raises an alert; else the critical."""
    trips: dict[str, list[float]] = {"passive": [], "critical": []}
    for trip in files.find(rf"{zone}/trip_point_\d+_(?=type)"):
        value = celsius(files.number(f"{trip}temp", 1000))
        if value is not None and value >= _LOWEST_LIMIT:
            trips.setdefault(files.text(f"{trip}type"), []).append(value)
    return max(trips["passive"], default=min(trips["critical"], default=None))
