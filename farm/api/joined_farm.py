"""A `farm serve` that this process has joined. It imports no Ray: the service calls the actors for it."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol, TypeVar

from farm.api.connection import Connection
from farm.api.socket_calls import Caller
from farm.core.artifact import Artifact, BuildRequest
from farm.core.claim import Claim
from farm.core.device import Device
from farm.core.errors import InputError, Unreachable, suggestion
from farm.core.job import Plan, Progress
from farm.core.platform import Facts
from farm.core.status import FarmStatus
from farm.engines.work import Work
from farm.jobs.workers import LeaseOutcome, Workers
from farm.leasing.client import Address
from farm.leasing.queue import Grant
from farm.measure.tasks import Task

CATCH_UP_SECONDS = 5.0
"""How long the service is given to notice an edit of its inventory."""

T = TypeVar("T")

log = logging.getLogger("farm")


class ServedDevices(Protocol):
    """What the service offers besides a `Connection` and its `Workers`."""

    async def devices(self) -> Mapping[str, Device]:
        """Those that its actors know of."""

    async def use(self, name: str) -> None:
        """`Workers.using`, until it is cancelled."""


class JoinedFarm:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self.workers = _JoinedWorkers(caller)

    def check(self) -> None:
        self._caller.check()

    async def include(self, devices: Sequence[Device]) -> None:
        deadline = time.monotonic() + CATCH_UP_SECONDS
        while True:
            known = self.workers.devices = await self._caller.call(ServedDevices.devices)
            behind = [device for device in devices if known.get(device.name) != device]
            if not behind or time.monotonic() > deadline:
                break
            await asyncio.sleep(0.2)
        for device in behind:
            if device.name not in known:
                raise InputError(
                    f'the running farm has no device "{device.name}"; {suggestion(device.name, known)}'
                )
            log.warning("%s is still in use as it was before the inventory's edit", device.name)

    async def status(self) -> FarmStatus:
        return await self._caller.call(Connection.status)

    async def start_run(self, run_id: str, plan: Plan, user: str, reopen: bool) -> None:
        await self._caller.call(Connection.start_run, run_id, plan, user, reopen)

    async def progress(self, run_id: str, seen: int) -> Progress | None:
        return await self._caller.call(Connection.progress, run_id, seen)

    async def cancel_run(self, run_id: str) -> None:
        await self._caller.call(Connection.cancel_run, run_id)

    async def tracker(self, site: str) -> tuple[Address, str | None]:
        return await self._caller.call(Connection.tracker, site)

    async def lease_if_drained(self, name: str, user: str) -> Grant | None:
        return await self._caller.call(Connection.lease_if_drained, name, user)

    async def end_lease(self, name: str, user: str) -> str | None:
        return await self._caller.call(Connection.end_lease, name, user)


class _JoinedWorkers:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self.devices: Mapping[str, Device] = {}

    def device(self, name: str) -> Device:
        if name not in self.devices:
            raise Unreachable("inventory", "the device is no longer in it")
        return self.devices[name]

    @contextlib.contextmanager
    def using(self, name: str) -> Iterator[None]:
        number = self._caller.begin(ServedDevices.use, name)
        try:
            yield
        finally:
            self._caller.cancel(number)

    async def reach(self, name: str, despite_drain: bool = False) -> Facts:
        return await self._caller.call(Workers.reach, name, despite_drain)

    async def work(self, work: Work[T]) -> T:
        return await self._caller.call(Workers.work, work)

    async def build(self, request: BuildRequest, seconds: float) -> Artifact:
        return await self._caller.call(Workers.build, request, seconds)

    async def measure(self, claim: Claim, task: Task) -> LeaseOutcome:
        return await self._caller.call(Workers.measure, claim, task)

    async def hindrance(self, name: str | None, user: str) -> str | None:
        return await self._caller.call(Workers.hindrance, name, user)

    def release(self, name: str, holder: str) -> None:
        self._caller.begin(Workers.release, name, holder)
