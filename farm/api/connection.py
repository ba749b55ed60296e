"""A process's hold on a farm, which is always another process. It imports no Ray."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

from farm.core.errors import InputError, Unreachable, suggestion
from farm.core.lab.device import Device
from farm.core.lab.status import FarmStatus
from farm.core.runs.job import Plan, Progress
from farm.core.system.socket_calls import Caller
from farm.engines.builder import Builder
from farm.jobs.workers import Workers
from farm.leasing.client import Address
from farm.leasing.queue import Grant

CATCH_UP_SECONDS = 5.0
"""How long `farm serve` is given to notice an edit of its inventory."""

log = logging.getLogger("farm")


class FarmCalls(Protocol):
    """What a farm answers besides `Workers`. A call raises `WorkerLost` if its actor has died."""

    async def include(self, devices: Sequence[Device]) -> Mapping[str, Device]:
        """Have a private farm look after these too, and return all the devices that the farm has."""

    async def use(self, name: str) -> None:
        """Do `Workers.using` until this is cancelled."""

    async def status(self) -> FarmStatus: ...

    async def start_run(self, run_id: str, plan: Plan, user: str, reopen: bool) -> None: ...

    async def progress(self, run_id: str, seen: int) -> Progress | None:
        """Return it with the results after the first `seen`, or None if the Coordinator lacks the run."""

    async def cancel_run(self, run_id: str) -> None: ...

    async def tracker(self, site: str) -> tuple[Address, str | None]:
        """Return where the site's tracker listens, and its token."""

    async def lease_if_drained(self, name: str, user: str) -> Grant | None:
        """Lease a drained device, which no tracker offers."""

    async def end_lease(self, name: str, user: str) -> str | None:
        """End the device's lease, and return its holder."""


class Connection:
    """It is the `Workers` of the process that holds it, and has the other calls in `farm`."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._devices: Mapping[str, Device] = {}
        self.check = caller.check
        self.farm: FarmCalls = caller.proxy(FarmCalls)  # type: ignore[type-abstract]
        workers: Workers = caller.proxy(Workers)  # type: ignore[type-abstract]
        self.reach, self.measure, self.hindrance = workers.reach, workers.measure, workers.hindrance
        builder = caller.proxy(Builder)
        self.work, self.build, self.warm_up = builder.work, builder.build, builder.warm_up

    async def include(self, devices: Sequence[Device]) -> None:
        """Make sure that the farm looks after these."""
        deadline = time.monotonic() + CATCH_UP_SECONDS
        while True:
            known = self._devices = await self.farm.include(devices)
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

    def device(self, name: str) -> Device:
        if name not in self._devices:
            raise Unreachable("inventory", "the device is no longer in it")
        return self._devices[name]

    @contextlib.contextmanager
    def using(self, name: str) -> Iterator[None]:
        number = self._caller.begin(FarmCalls.use, name)
        try:
            yield
        finally:
            self._caller.cancel(number)

    def release(self, name: str, holder: str) -> None:
        self._caller.begin(Workers.release, name, holder)
