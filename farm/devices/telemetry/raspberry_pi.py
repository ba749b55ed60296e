"""A Raspberry Pi's firmware throttles behind the kernel's back: cpufreq does not show it."""

from __future__ import annotations

import re

from farm.core.lab.device import Device
from farm.core.lab.telemetry import Telemetry
from farm.devices.telemetry.conditions import HEAT
from farm.devices.telemetry.files import Files

# vcgencmd needs the video group. The file is deprecated and may be stale, and hwmon knows only the voltage.
_FILE = "sys/devices/platform/soc/soc:firmware/get_throttled"
SCRIPT = f"""
limited vcgencmd.txt vcgencmd get_throttled
first {_FILE}
for chip in sys/class/hwmon/hwmon*; do
    read -r line <"$chip/name" && [ "$line" = rpi_volt ] || continue
    read -r line <"$chip/in0_lcrit_alarm" && emit rpi-volt.txt "$line"
done
"""

# Bits 16 to 19 repeat these for any time since boot, which says nothing about now.
_UNDER_VOLTAGE, _CAPPED, _THROTTLED, _SOFT_LIMIT = 0x1, 0x2, 0x4, 0x8
# The zone's own trip points say only when the kernel would shut down.
_ZONE, _LIMIT_CELSIUS = "cpu-thermal", 80.0


def read(files: Files, device: Device) -> Telemetry:
    answers = (files.text(path) for path in ("vcgencmd.txt", _FILE, "rpi-volt.txt"))
    found = next(
        filter(None, (re.fullmatch(r"(?:throttled=)?(?:0x)?([0-9a-fA-F]{1,8})", a) for a in answers)), None
    )
    if found is None:
        return Telemetry()
    bits = int(found[1], 16)
    reasons = []
    if bits & _UNDER_VOLTAGE:
        reasons.append("under-voltage")
    elif bits & (_CAPPED | _THROTTLED):
        # The firmware has only these two causes.
        reasons.append(f"{HEAT} (firmware)")
    if bits & _SOFT_LIMIT:
        reasons.append(f"{HEAT} (soft limit)")
    limits = {_ZONE: _LIMIT_CELSIUS} if files.find("sys/class/thermal/") else {}
    return Telemetry(
        temperature_limit_celsius=limits, throttled=bool(reasons), throttle_reasons=tuple(reasons)
    )
