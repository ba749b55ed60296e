"""Load, processor time and memory."""

from __future__ import annotations

import re

from farm.core.lab.device import Device
from farm.core.lab.telemetry import Telemetry
from farm.devices.telemetry.files import Files, number

SCRIPT = """
first proc/stat proc/uptime proc/loadavg
keyed proc/meminfo MemTotal MemAvailable
"""

_TICKS_PER_SECOND = 100
# Columns of /proc/stat: user, nice, system, irq, softirq, steal. Guests are already within user and nice.
_BUSY = (0, 1, 2, 5, 6, 7)


def read(files: Files, device: Device) -> Telemetry:
    return Telemetry(
        load_average=number(files.text("proc/loadavg").partition(" ")[0]),
        uptime_seconds=number(files.text("proc/uptime").partition(" ")[0]),
        cpu_busy_seconds=_busy_seconds(files),
        memory_total_bytes=_memory(files, "MemTotal"),
        memory_available_bytes=_memory(files, "MemAvailable"),
    )


def _busy_seconds(files: Files) -> float | None:
    found = re.match(r"cpu((?: +[0-9]{1,20}){8})", files.text("proc/stat"))
    return sum(int(found[1].split()[column]) for column in _BUSY) / _TICKS_PER_SECOND if found else None


def _memory(files: Files, key: str) -> int | None:
    found = re.search(rf"^{key}:\s*([0-9]{{1,15}}) kB", files.text("proc/meminfo"), re.MULTILINE)
    return int(found[1]) * 1024 if found else None
