"""What readings mean for a timing."""

from __future__ import annotations

import re

from farm.core.lab.telemetry import Telemetry

HEAT = "thermal"
"""Starts every reason for throttling that waiting can cure."""
MARGIN_CELSIUS = 3.0

# Waiting for these to cool helps no timing: they are not the processor's, or not thermometers at all.
_NOT_THE_CHIP = re.compile(r"pmic|battery|charger|wifi|acpitz|INT3400|^pch_|^SEN\d", re.IGNORECASE)


def too_hot(telemetry: Telemetry) -> str | None:
    """Why a timing should wait for the device to cool, if it should."""
    readings = {
        name: c for name, c in telemetry.temperature_celsius.items() if not _NOT_THE_CHIP.search(name)
    }
    limits = telemetry.temperature_limit_celsius
    headroom = {name: limits[name] - reading for name, reading in readings.items() if name in limits}
    if headroom and headroom[name := min(headroom, key=headroom.__getitem__)] <= MARGIN_CELSIUS:
        return f"{name} is at {readings[name]:.0f} °C, and its limit is {limits[name]:.0f} °C"

    reasons = ", ".join(reason for reason in telemetry.throttle_reasons if reason.startswith(HEAT))
    if not reasons:
        return None
    if not readings:
        return f"it is throttled: {reasons}"
    name = max(readings, key=readings.__getitem__)
    return f"{name} is at {readings[name]:.0f} °C, and the device is throttled: {reasons}"
