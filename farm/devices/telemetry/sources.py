"""All the sources, and their readings as one."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, Protocol

from farm.core.lab.device import Device
from farm.core.lab.telemetry import Telemetry
from farm.devices.telemetry import (
    cpufreq,
    devfreq,
    hwmon,
    jetson,
    nvidia_smi,
    rapl,
    raspberry_pi,
    system,
    thermal,
)
from farm.devices.telemetry.files import Files

_log = logging.getLogger(__name__)


class Source(Protocol):
    """A module of this package."""

    SCRIPT: str
    """POSIX shell that fetches its files with the functions in farm/devices/snapshot.py."""

    def read(self, files: Files, device: Device) -> Telemetry: ...


# Counters come first, nearest to the moment asked about, and commands that may hang come last.
# Where two name the same sensor, the later and more specific one wins.
SOURCES: tuple[Source, ...] = (
    rapl,
    system,
    cpufreq,
    thermal,
    hwmon,
    devfreq,
    jetson,
    raspberry_pi,
    nvidia_smi,
)
SCRIPT = "".join(source.SCRIPT for source in SOURCES)
OPENING_SCRIPT = "".join(source.SCRIPT for source in reversed(SOURCES))
"""Before a timing, counters come last, so that they do not count the commands."""


def read(snapshot: Mapping[str, str], device: Device) -> Telemetry:
    files = Files(snapshot)
    fields: dict[str, Any] = {}
    for source in SOURCES:
        try:
            part = source.read(files, device)
        except Exception:
            # Vendor kernels print the unforeseen, which must cost no other reading, and no job.
            _log.debug("%s: could not read %s", device.name, source, exc_info=True)
            continue
        for field in dataclasses.fields(part):
            fields[field.name] = _combine(fields.get(field.name), getattr(part, field.name))
    return Telemetry(**fields)


def _combine(earlier: Any, later: Any) -> Any:
    if earlier is None or later is None:
        return later if earlier is None else earlier
    if isinstance(earlier, dict):
        return earlier | later
    return earlier + later if isinstance(earlier, tuple) else earlier or later
