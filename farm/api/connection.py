"""A process's hold on a farm: one of its own, or the standing one that it has joined."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import Collection, Sequence
from typing import Protocol

from farm.api import discovery
from farm.api.discovery import Served
from farm.cluster import start
from farm.cluster.actor_calls import ActorCalls
from farm.cluster.coordinator_actor import CoordinatorActor
from farm.cluster.remote import Remote
from farm.cluster.retrying import outlasting
from farm.cluster.roster import Roster
from farm.cluster.supervisor import Settings, Supervisor
from farm.core.device import Device
from farm.core.errors import FarmError, FarmStopped, InputError, suggestion
from farm.core.loop import Loop

CATCH_UP_SECONDS = 5.0
"""How long the standing farm is given to notice an edit of its inventory."""

KEEP_SECONDS = 0.5

log = logging.getLogger("farm")


class Connection(Protocol):
    coordinator: Remote[CoordinatorActor]
    workers: ActorCalls

    def roster(self) -> Roster: ...

    async def include(self, devices: Sequence[Device]) -> None:
        """Make sure that the farm looks after these."""

    def check(self) -> None:
        """Raise if the farm is gone for good."""


class OwnFarm:
    def __init__(
        self, stack: contextlib.ExitStack, loop: Loop, address: str | None, settings: Settings
    ) -> None:
        self.cluster = stack.enter_context(start.connected(start.Cluster(address) if address else None))
        self.supervisor = loop.wait(_supervise(settings))
        stack.callback(lambda: loop.wait(self.supervisor.stop()))
        self.coordinator = self.supervisor.coordinator.handle
        self.workers = ActorCalls(self.roster, self.check)
        self._standing = settings.standing
        self._has_sites = address is not None or self.cluster.token_file is None
        self._devices: dict[str, Device] = {}

    def roster(self) -> Roster:
        return self.supervisor.roster()

    async def include(self, devices: Sequence[Device]) -> None:
        """Only now are they contacted, so a run on one device leaves the rest of the lab alone."""
        if not self._standing:  # That one follows its file alone.
            await self.replace([*self._devices.values(), *devices])

    async def replace(self, devices: Sequence[Device]) -> None:
        for device in devices:
            if device.site and not self._has_sites:
                raise InputError(
                    f'{device.origin}: device "{device.name}" is at the site "{device.site}", which needs '
                    "a Ray cluster; name one with --address"
                )
        self._devices = {device.name: device for device in devices}
        await self.supervisor.set_devices(list(self._devices.values()))

    def check(self) -> None:
        self.supervisor.check()


class JoinedFarm:
    def __init__(self, stack: contextlib.ExitStack, loop: Loop, standing: Served) -> None:
        stack.enter_context(start.connected(start.Cluster(standing.ray_address, standing.ray_token_file)))
        self._standing = standing
        self.coordinator = Remote[CoordinatorActor].named(standing.coordinator, start.NAMESPACE)
        self.workers = ActorCalls(self.roster, self.check)
        self._roster = loop.wait(self._fetch(()))
        stack.callback(loop.start(self._keep_devices()).cancel)

    def roster(self) -> Roster:
        return self._roster

    async def include(self, devices: Sequence[Device]) -> None:
        deadline = time.monotonic() + CATCH_UP_SECONDS
        while True:
            self._roster = await self._fetch([device.name for device in devices])
            posts = self._roster.posts
            behind = [d for d in devices if d.name not in posts or posts[d.name].device != d]
            if not behind:
                return
            if time.monotonic() > deadline:
                break
            await asyncio.sleep(0.2)
        for device in behind:
            if device.name not in posts:
                raise InputError(
                    f'the running farm has no device "{device.name}"; {suggestion(device.name, posts)}'
                )
            log.warning("%s is still in use as it was before the inventory's edit", device.name)

    def check(self) -> None:
        if discovery.find_served(wait=False) != self._standing:
            raise FarmStopped(
                "the `farm serve` that this had joined has stopped; `farm resume` continues a run"
            )

    async def _keep_devices(self) -> None:
        """Tells the farm which devices are in use here, so that an edit of its inventory waits for them."""
        while True:
            await asyncio.sleep(KEEP_SECONDS)
            if in_use := self.workers.in_use:
                with contextlib.suppress(FarmError):  # Whatever is using them meets the same, and reports it.
                    self._roster = await self._fetch(in_use)

    async def _fetch(self, in_use: Collection[str]) -> Roster:
        return await outlasting(
            lambda: self.coordinator.call(CoordinatorActor.roster, in_use),
            lambda error: FarmError(f"the running farm's Coordinator keeps failing: {error}"),
            self.check,
        )


async def _supervise(settings: Settings) -> Supervisor:
    return Supervisor(settings)
