"""A farm whose actors this process creates and supervises."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Mapping, Sequence

from farm.api.connection import FarmCalls
from farm.cluster import start
from farm.cluster.actor_calls import ActorCalls
from farm.cluster.coordinator_actor import CoordinatorActor
from farm.cluster.host_actor import HostActor
from farm.cluster.roster import farm_status
from farm.cluster.supervisor import Settings, Supervisor
from farm.cluster.tracker_actor import TrackerActor
from farm.core.errors import InputError
from farm.core.lab.device import Device
from farm.core.lab.status import FarmStatus
from farm.core.runs.job import Plan, Progress
from farm.core.system.loop import Loop
from farm.core.system.socket_calls import answer_calls
from farm.engines.builder import Builder, BuilderSocket
from farm.jobs.workers import Workers
from farm.leasing.client import Address
from farm.leasing.queue import Grant


class OwnFarm:
    """It answers `FarmCalls`, on a Ray that is connected already. `stack` stops it."""

    def __init__(
        self,
        stack: contextlib.ExitStack,
        loop: Loop,
        cluster: start.Cluster,
        settings: Settings,
        builder: Builder,
    ) -> None:
        async def supervise() -> Supervisor:
            self._builds = await answer_calls(socket.path, {Builder.__name__: builder})
            return Supervisor(settings, socket, lambda: self.workers.in_use)

        socket = BuilderSocket(cluster.folder / "builder.sock")
        stack.callback(loop.cancel_all)  # Nothing may call Ray while it shuts down.
        self.workers: ActorCalls = ActorCalls(lambda: self.supervisor.roster(), self.check)
        self.supervisor: Supervisor = loop.wait(supervise())
        stack.callback(lambda: loop.wait(self.supervisor.stop()))
        calls: FarmCalls = self
        self.answering = {
            FarmCalls.__name__: calls,
            Workers.__name__: self.workers,
            Builder.__name__: builder,
        }
        """The objects that answer a client, by the name of the class whose methods it calls."""
        self._coordinator = self.supervisor.coordinator.handle
        self._standing = settings.standing
        self._has_sites = cluster.address is not None
        self._devices: dict[str, Device] = {}

    async def include(self, devices: Sequence[Device]) -> Mapping[str, Device]:
        """Only now are they contacted, so a run on one device leaves the rest of the lab alone."""
        if not self._standing:  # That one follows its file alone.
            await self.replace([*self._devices.values(), *devices])
        posts = self.supervisor.roster().posts
        await self.supervisor.settled()
        return {name: post.device for name, post in posts.items()}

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

    async def status(self) -> FarmStatus:
        await self.include(())
        roster = self.supervisor.roster()
        hosts, trackers = await asyncio.gather(
            asyncio.gather(*(host.call(HostActor.statuses) for host in roster.hosts), return_exceptions=True),
            asyncio.gather(
                *(t.call(TrackerActor.report) for t in roster.trackers.values()), return_exceptions=True
            ),
        )
        heard = [status for answer in hosts if isinstance(answer, tuple) for status in answer]
        reports = zip(roster.trackers, trackers, strict=True)
        return farm_status(roster, heard, {s: r for s, r in reports if not isinstance(r, BaseException)})

    async def start_run(self, run_id: str, plan: Plan, user: str, reopen: bool) -> None:
        await self._coordinator.call(CoordinatorActor.start, run_id, plan, user, reopen)

    async def progress(self, run_id: str, seen: int) -> Progress | None:
        return await self._coordinator.call(CoordinatorActor.progress, run_id, seen)

    async def cancel_run(self, run_id: str) -> None:
        await self._coordinator.call(CoordinatorActor.cancel, run_id)

    async def tracker(self, site: str) -> tuple[Address, str | None]:
        roster = self.supervisor.roster()
        return await roster.trackers[site].call(TrackerActor.address), roster.token

    async def lease_if_drained(self, name: str, user: str) -> Grant | None:
        return await self.workers.post(name).host.call(HostActor.lease_if_drained, name, user)

    async def end_lease(self, name: str, user: str) -> str | None:
        return await self.workers.post(name).host.call(HostActor.end_lease, name, user)

    async def use(self, name: str) -> None:
        with self.workers.using(name):
            await asyncio.Event().wait()
