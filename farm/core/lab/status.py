"""The live state of a running farm, as its pages and metrics show it."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from farm.core.lab.device import Backend, Device
from farm.core.lab.platform import Facts
from farm.core.lab.telemetry import Telemetry

WAIT_BUCKETS = (0.001, 0.01, 0.1, 0.5, 1.0, 5.0, 15.0, 60.0, 300.0, 1800.0)


class DeviceState(StrEnum):
    UNKNOWN = "unknown"
    STARTING = "starting"
    IDLE = "idle"
    BUSY = "busy"
    DOWN = "down"
    QUARANTINED = "quarantined"
    DRAINED = "drained"


@dataclass(frozen=True)
class DeviceStatus:
    name: str
    backend: Backend
    pool: str | None
    labels: Mapping[str, str]
    state: DeviceState = DeviceState.UNKNOWN
    reason: str | None = None
    """Why it is in that state."""
    up: bool = False
    """Whether its last health check passed; a drained device can be up or not."""
    holder: str | None = None
    site: str | None = None
    facts: Facts | None = None
    telemetry: Telemetry | None = None
    busy_seconds: float = 0.0
    held_since: float | None = None
    held_until: float | None = None
    """When its lease ends at the latest, once that is known."""
    draining: bool = False
    """Whether it will be drained once its lease ends."""
    emulated: bool = False

    @classmethod
    def of(cls, device: Device, state: DeviceState, reason: str | None = None, **live: Any) -> DeviceStatus:
        listed = (device.name, device.backend, device.pool, device.labels)
        return cls(*listed, state, reason, site=device.site, emulated=bool(device.emulator), **live)

    @property
    def hold(self) -> str | None:
        """Who has it, for people."""
        if self.held_since is None:
            return self.holder
        since, until = (
            at and time.strftime("%H:%M:%S", time.localtime(at)) for at in (self.held_since, self.held_until)
        )
        return f"{self.holder} since {since}" + (f", until {until} at the latest" if until else "")


@dataclass(frozen=True)
class WaitingRequest:
    key: str
    user: str
    priority: int
    waited_seconds: float


@dataclass(frozen=True)
class FarmStatus:
    devices: tuple[DeviceStatus, ...] = ()
    queue: tuple[WaitingRequest, ...] = ()
    lease_wait_counts: tuple[int, ...] = (0,) * (len(WAIT_BUCKETS) + 1)
    """Granted leases in each of WAIT_BUCKETS and then beyond the last; not cumulative."""
    lease_wait_seconds: float = 0.0
    trackers: Mapping[str, tuple[str, int]] = field(default_factory=dict)
    """Each site's tracker; the controller's own site is named ""."""
    inventory_error: str | None = None
    """Why the inventory's latest edit was not applied."""
    taken_at: float = 0.0
