"""Jobs' claims on a group's devices: wait for the lease, send the files, let the device cool, end it."""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass
from pathlib import Path

from farm.core.errors import WorkerLost
from farm.core.lab.channel import Delivery, Ending, Endpoint
from farm.core.lab.claim import Claim
from farm.core.runs.bundle import Bundle
from farm.devices.telemetry import too_hot
from farm.hosting.device_group import DeviceGroup
from farm.hosting.lease import Lease
from farm.leasing.client import Address
from farm.toolchain import engines

COOLING_POLL_SECONDS = 1.0
ENDING_SECONDS = 10.0
"""How long a lease is given to end by itself once its Runner is done."""
FORGET_SECONDS = 120.0
BACK_TO_BACK_SECONDS = 1.0
"""Someone else's server or tracker cannot be reserved, so there a longer wait is what shows an intruder."""


@dataclass(frozen=True)
class Staged:
    gateway: Address
    ticket: str
    delivery: Delivery | None
    cooled_seconds: float
    back_to_back: bool
    """Whether nothing came between the holder's last lease and this one."""
    runtime: Delivery | None = None
    """Of the artifact's engine, where the farm sends it."""


class Claims:
    def __init__(self, group: DeviceGroup, token: str | None) -> None:
        self._group = group
        self._token = token
        self._waiting: dict[str, asyncio.Task[Staged]] = {}
        self._leases: dict[str, Lease] = {}

    def ids(self) -> set[str]:
        return {*self._waiting, *self._leases}

    async def acquire(self, claim_id: str, claim: Claim) -> Staged:
        task = self._waiting[claim_id] = asyncio.create_task(self._acquire(claim_id, claim))
        try:
            await asyncio.wait([task])
        finally:
            del self._waiting[claim_id]
        if task.cancelled():
            raise WorkerLost("the claim was ended")
        return task.result()

    async def end(self, claim_id: str, at_once: bool) -> Ending | None:
        """At whichever stage it is. Closing its socket frees a Runner's blocked call."""
        if task := self._waiting.get(claim_id):
            task.cancel()
        if (lease := self._leases.pop(claim_id, None)) is None:
            return None
        if lease.connected and not at_once:
            # Its client has hung up; the agent's report, or the link's time-out, says how it ended.
            await asyncio.wait([lease.ended], timeout=ENDING_SECONDS)
        lease.end()
        return await asyncio.shield(lease.ended)

    async def _acquire(self, claim_id: str, claim: Claim) -> Staged:
        libraries = await self._libraries(claim)  # Before the lease, which a download should not hold.
        gateway, lease, back_to_back = await self._group.request(claim, self._token)
        self._leases[claim_id] = lease
        # The Coordinator that would end it may have died.
        forget = asyncio.get_running_loop().call_later
        lease.ended.add_done_callback(lambda _: forget(FORGET_SECONDS, self._leases.pop, claim_id, None))
        monitor, artifact, turn = self._group.monitors[claim.device], claim.artifact, claim.turn
        waited = cooled = 0.0
        runtime: Delivery | None = None

        async def prepare(endpoint: Endpoint) -> Delivery | None:
            nonlocal waited, cooled, runtime
            waited = time.monotonic() - lease.since
            delivery = await endpoint.send(artifact.bundle, artifact.folder, claim.rehash, turn.beside)
            if libraries and (needed := artifact.runtime):
                runtime = await endpoint.send(*libraries, rehash=True, engine=needed.engine)
            start = time.monotonic()
            while cooled < turn.cool_down_seconds and monitor.telemetry and too_hot(monitor.telemetry):
                await asyncio.sleep(min(COOLING_POLL_SECONDS, turn.cool_down_seconds - cooled))
                await monitor.poll()
                cooled = time.monotonic() - start
            return delivery

        delivery = await lease.claim(prepare, turn.more)
        intruded = not monitor.device.managed and waited > BACK_TO_BACK_SECONDS
        return Staged(
            gateway, lease.ticket, delivery, cooled, back_to_back and not (intruded or cooled), runtime
        )

    async def _libraries(self, claim: Claim) -> tuple[Bundle, Path] | None:
        needed, monitor = claim.artifact.runtime, self._group.monitors.get(claim.device)
        if not (needed and needed.wheel) or (monitor and monitor.device.own_runtime(needed.engine)):
            return None
        return await asyncio.to_thread(engines.libraries, needed.wheel, needed.arch)
