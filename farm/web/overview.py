"""The status page: devices, the queue and recent runs."""

from __future__ import annotations

import time
from dataclasses import dataclass

from farm.core.errors import FarmError
from farm.core.lab.status import DeviceStatus, FarmStatus
from farm.results import Store
from farm.results.report.page import templates

STALE_SECONDS = 30
_RECENT_RUNS = 12
_NEAR_LIMIT_CELSIUS = 5.0
_HOT_CELSIUS = 85.0


@dataclass(frozen=True)
class Heat:
    sensor: str
    celsius: float
    hot: bool


def overview(status: FarmStatus) -> str:
    try:
        with Store() as store:
            runs, store_error = store.runs(_RECENT_RUNS), None
    except FarmError as error:
        runs, store_error = [], str(error)
    stale = 0 < status.taken_at < time.time() - STALE_SECONDS
    template = templates("farm.web").get_template("overview.html")
    return template.render(
        root="./", status=status, stale=stale, runs=runs, store_error=store_error, heat=_heat
    )


def _heat(device: DeviceStatus) -> Heat | None:
    """The hottest sensor, preferring one that is near its limit."""
    if not (device.up and device.telemetry):
        return None
    limits = device.telemetry.temperature_limit_celsius
    readings = [
        Heat(
            name, celsius, celsius >= (limits[name] - _NEAR_LIMIT_CELSIUS if name in limits else _HOT_CELSIUS)
        )
        for name, celsius in device.telemetry.temperature_celsius.items()
    ]
    return max(readings, key=lambda heat: (heat.hot, heat.celsius), default=None)
