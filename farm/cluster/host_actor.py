"""The DeviceHost actor: up to 64 devices of one site."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass

from farm.cluster import transfer
from farm.cluster.actor import Actor
from farm.cluster.remote import Remote
from farm.cluster.tracker_actor import TrackerActor
from farm.core.artifact import Artifact
from farm.core.channel import Delivery, Ending, Endpoint
from farm.core.device import Device
from farm.core.errors import WorkerLost
from farm.core.status import DeviceStatus
from farm.core.telemetry import Telemetry
from farm.devices.health import Policy
from farm.devices.telemetry import too_hot
from farm.hosting.device_group import DeviceGroup
from farm.hosting.lease import Lease
from farm.leasing.client import Address

COOLING_POLL_SECONDS = 1.0
ENDING_SECONDS = 10.0
"""How long a lease is given to end by itself once its Runner is done."""
FORGET_SECONDS = 120.0


@dataclass(frozen=True)
class HostConfig:
    devices: tuple[Device, ...]
    drained: frozenset[str]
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


@dataclass(frozen=True)
class Claim:
    """A job's request for one lease."""

    id: str
    device: str
    user: str
    priority: int
    artifact: Artifact
    rehash: bool
    cool_down_seconds: float


@dataclass(frozen=True)
class Staged:
    gateway: Address
    ticket: str
    delivery: Delivery | None
    cooled_seconds: float


class HostActor(Actor[HostConfig]):
    def __init__(self, environment: Mapping[str, str]) -> None:
        super().__init__(environment)
        self._group: DeviceGroup | None = None
        self._claims: dict[str, asyncio.Task[Staged]] = {}
        self._leases: dict[str, Lease] = {}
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
        return Readiness(monitor.status(), monitor.trying, monitor.misconfigured)

    async def acquire(self, claim: Claim) -> Staged:
        """Wait for the device and the machine's turn, send the files, and let it cool."""
        task = self._claims[claim.id] = self._spawn(self._acquire(claim))
        try:
            await asyncio.wait([task])
        finally:
            del self._claims[claim.id]
        if task.cancelled():
            raise WorkerLost("the claim was released")
        return task.result()

    async def release(self, claim_id: str, at_once: bool) -> Ending | None:
        """End a claim at whichever stage it is. Closing its socket frees a Runner's blocked call."""
        if task := self._claims.get(claim_id):
            task.cancel()
        if (lease := self._leases.pop(claim_id, None)) is None:
            return None
        if at_once or not lease.connected:
            lease.end()
        else:
            # Its client has hung up; the agent's report, or the link's time-out, says how it ended.
            await asyncio.wait([lease.ended], timeout=ENDING_SECONDS)
            lease.end()
        return await asyncio.shield(lease.ended)

    async def end_orphans(self, kind: str, successor: str) -> None:
        for claim_id in {*self._claims, *self._leases}:
            if claim_id.startswith(kind) and not claim_id.startswith(successor):
                self._spawn(self.release(claim_id, at_once=True))

    async def poll(self, name: str) -> Telemetry | None:
        monitor = (await self._devices()).monitors.get(name)
        return await monitor.poll() if monitor else None

    async def holds(self, artifact: Artifact) -> Artifact | None:
        return await asyncio.to_thread(transfer.received, artifact)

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
            self._group = group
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

    async def _acquire(self, claim: Claim) -> Staged:
        group = await self._devices()
        prefix = f"{self.config.token}/" if self.config.token else ""
        try:
            gateway, lease = await group.request(claim.device, prefix, claim.user, claim.priority)
        except ConnectionError as error:
            raise WorkerLost(str(error)) from None
        self._leases[claim.id] = lease
        # The Coordinator that would release it may have died.
        forget = asyncio.get_running_loop().call_later
        lease.ended.add_done_callback(lambda _: forget(FORGET_SECONDS, self._leases.pop, claim.id, None))
        monitor = group.monitors[claim.device]
        cooled = 0.0

        async def prepare(endpoint: Endpoint) -> Delivery | None:
            nonlocal cooled
            delivery = await endpoint.send(claim.artifact.bundle, claim.artifact.folder, claim.rehash)
            start = time.monotonic()
            while cooled < claim.cool_down_seconds and monitor.telemetry and too_hot(monitor.telemetry):
                await asyncio.sleep(min(COOLING_POLL_SECONDS, claim.cool_down_seconds - cooled))
                await monitor.poll()
                cooled = time.monotonic() - start
            return delivery

        delivery = await lease.claim(prepare)
        return Staged(gateway, lease.ticket, delivery, cooled)
