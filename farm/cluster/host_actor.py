"""The DeviceHost actor: up to 128 devices of one site."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass

from farm.cluster import transfer
from farm.cluster.actor import Actor
from farm.cluster.remote import Remote
from farm.cluster.tracker_actor import TrackerActor
from farm.core.errors import Unreachable, WorkerLost
from farm.core.lab.channel import Ending
from farm.core.lab.claim import Claim
from farm.core.lab.device import Device
from farm.core.lab.status import DeviceStatus
from farm.core.lab.telemetry import Telemetry
from farm.core.runs.artifact import Artifact
from farm.devices.health import Policy
from farm.hosting.claims import Claims, Staged
from farm.hosting.device_group import DeviceGroup
from farm.leasing.client import Address
from farm.leasing.queue import Grant


@dataclass(frozen=True)
class HostConfig:
    devices: tuple[Device, ...]
    drained: Mapping[str, str]
    """Why, by device."""
    tracker: Remote[TrackerActor]
    listen: str
    secret: str
    token: str | None
    policy: Policy


@dataclass(frozen=True)
class Readiness:
    status: DeviceStatus
    trying: bool
    misconfigured: bool
    fault: Unreachable | None


class HostActor(Actor[HostConfig]):
    def __init__(self, environment: Mapping[str, str]) -> None:
        super().__init__(environment)
        self._group: DeviceGroup | None = None
        self._reported: dict[str, DeviceStatus] = {}

    async def statuses(self) -> tuple[DeviceStatus, ...]:
        return tuple(monitor.status() for monitor in (await self._devices()).monitors.values())

    async def reach(self, name: str, wake: bool) -> Readiness | None:
        """None while the device is not, or not yet, one of this actor's."""
        monitor = (await self._devices()).settled(name)
        if monitor is None:
            return None
        if wake:
            monitor.wake()
        for _ in range(100):
            if not monitor.trying:
                break
            await asyncio.sleep(0.02)
        return Readiness(monitor.status(), monitor.trying, monitor.misconfigured, monitor.fault)

    async def acquire(self, claim_id: str, claim: Claim) -> Staged:
        await self._configured.wait()
        return await self._claims.acquire(claim_id, claim)

    async def end(self, claim_id: str, at_once: bool) -> Ending | None:
        await self._configured.wait()
        return await self._claims.end(claim_id, at_once)

    async def release(self, name: str, holder: str) -> None:
        if monitor := (await self._devices()).monitors.get(name):
            monitor.release(holder)

    async def hindrance(self, name: str, user: str, leases_only: bool) -> str | None:
        return (await self._devices()).hindrance(name, user, leases_only)

    async def lease_if_drained(self, name: str, user: str) -> Grant | None:
        group = await self._devices()
        if (monitor := group.monitors.get(name)) is None or not monitor.is_drained:
            return None
        return Grant(*group.gateway, (await monitor.lease_while_drained(user)).ticket)

    async def end_lease(self, name: str, user: str) -> str | None:
        """Whose it was."""
        monitor = (await self._devices()).monitors.get(name)
        if monitor is None or (lease := monitor.lease) is None:
            return None
        lease.end(Ending("cancelled", f"{user} has ended this lease with `farm release`"))
        await asyncio.shield(lease.ended)
        return lease.user

    async def end_orphans(self, kind: str, successor: str) -> None:
        await self._configured.wait()
        orphans = [
            each for each in self._claims.ids() if each.startswith(kind) and not each.startswith(successor)
        ]
        await asyncio.gather(*(self._claims.end(each, at_once=True) for each in orphans))

    async def poll(self, name: str, opening: bool) -> Telemetry | None:
        monitor = (await self._devices()).monitors.get(name)
        return await monitor.poll(opening) if monitor else None

    async def holds(self, artifact: Artifact, rehash: bool) -> Artifact | None:
        return await asyncio.to_thread(transfer.received, artifact, rehash)

    async def receive(self, piece: transfer.Piece) -> None:
        await asyncio.to_thread(transfer.store, piece)

    async def stop(self) -> None:
        if self._group:
            await self._group.stop()

    async def _devices(self) -> DeviceGroup:
        await self._configured.wait()
        assert self._group
        return self._group

    async def _apply(self) -> None:
        if self._group is None:
            group = DeviceGroup(self._find_tracker, self.config.secret, self.config.policy)
            await group.start(self.config.listen)
            self._group, self._claims = group, Claims(group, self.config.token)
        self._reported = {}
        self._group.set_devices(self.config.devices, self.config.drained)

    def _report(self) -> tuple[tuple[DeviceStatus, ...], tuple[str, ...]]:
        """The statuses that have changed since the last report, and what to log."""
        assert self._group
        events = tuple(self._group.events)
        self._group.events.clear()
        before, self._reported = (
            self._reported,
            {name: k.status() for name, k in self._group.monitors.items()},
        )
        return tuple(status for name, status in self._reported.items() if status != before.get(name)), events

    async def _find_tracker(self) -> Address:
        try:
            address: Address = await self.config.tracker.call(TrackerActor.address)
        except WorkerLost as error:
            raise ConnectionError(error) from None
        return address
