"""One user's work on one device. Runs, checks, profiles and tuning all go through this."""

from __future__ import annotations

import asyncio
import contextlib
import getpass
import os
import secrets
import time
from collections.abc import Awaitable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, TypeVar

from farm.core.errors import BuildFailed, JobError, OutOfMemory, Unreachable, Unsupported, WrongResult
from farm.core.lab.claim import ALONE, Claim, Turn
from farm.core.lab.device import Backend, Device
from farm.core.lab.platform import Facts
from farm.core.runs.artifact import Artifact, BuildRequest, Reuse
from farm.core.runs.job import RunOptions
from farm.engines.work import Work
from farm.jobs.waiting import Wait
from farm.jobs.workers import LeaseOutcome, Workers
from farm.measure.tasks import Task

MAX_SETBACKS = 3
RETRY_SECONDS = 1.0

T = TypeVar("T")


@dataclass(eq=False)
class Deployment:
    """An artifact on its way to, or on, a session's device."""

    artifact: Artifact
    request: BuildRequest | None = None
    """To build it again, should the cache lose or damage it. None for one that is not in the cache."""
    hashed: bool = False
    """Whether the device's copy is known to be right."""
    setbacks: int = 0
    """How often the device or the artifact was lost under it."""
    log: Path | None = None
    """Where what its processes print is kept."""


class DeviceSession:
    device: Device
    facts: Facts

    def __init__(
        self,
        workers: Workers,
        name: str,
        options: RunOptions,
        user: str | None = None,
        despite_drain: bool = False,
    ) -> None:
        self.name = name
        self.options = options
        self.activity = "connecting"
        self.lost: Unreachable | None = None
        """Why the device is gone for good."""
        self.seconds = 0.0
        """Of the device's time, in the leases that have ended well."""
        self.wait = Wait(options)
        self._despite_drain = despite_drain
        self._workers = workers
        self._user = user or user_name()
        self._holder = secrets.token_hex(8)
        self._held = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._held.enter_context(self._workers.using(self.name))
        self._held.callback(self.release)
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    async def ready(self) -> Facts:
        """A device that is off at the start is not waited for."""
        self.device = self._workers.device(self.name)
        self.facts = await self._workers.reach(self.name, self._despite_drain)
        return self.facts

    async def build(self, request: BuildRequest) -> Deployment:
        self.release()
        building = self._workers.build(request, self.options.build_timeout_seconds)
        return self.deploy(await self.awaited(building, building=True), request)

    async def work(self, work: Work[T]) -> T:
        self.release()
        return await self.awaited(self._workers.work(work), building=True)

    async def awaited(self, step: Awaitable[T], building: bool = False) -> T:
        """Once one step has waited too long, the device is given up."""
        device = None if building else self.name
        try:
            return await self.wait.through(step, lambda: self._workers.hindrance(device, self._user))
        except Unreachable as error:
            self.lost = error if error.step == "waited" else self.lost
            raise

    def deploy(self, artifact: Artifact, request: BuildRequest | None = None) -> Deployment:
        refuse_oversized(artifact, self.facts)
        needed = artifact.runtime
        is_sent = needed and (needed.wheel or needed.files) and self.device.backend is Backend.CPU
        if needed and not is_sent and not self.device.own_runtime(name := needed.engine):
            raise Unsupported(f"the farm has no {name} for this device; name its own in `{name}_dir`")
        if request:
            artifact = replace(artifact.within(request.workload.tolerance), point=request.workload.point)
        return Deployment(artifact, request)

    async def measure(
        self, deployment: Deployment, task: Task, turn: Turn = ALONE, timeout_seconds: float | None = None
    ) -> LeaseOutcome:
        """Run one fresh process. The device then stays reserved for the next, until `release`."""
        while True:
            claim = Claim(
                self.name,
                self._holder,
                self._user,
                self.options.priority,
                deployment.artifact,
                not deployment.hashed,
                timeout_seconds or self.options.timeout_seconds,
                turn,
                deployment.log,
                self._despite_drain,
            )
            try:
                outcome = await self.awaited(self._workers.measure(claim, task))
            except JobError as error:
                deployment.setbacks += 1
                if (
                    self.lost
                    or deployment.setbacks >= MAX_SETBACKS
                    or not await self._mend(deployment, error)
                ):
                    raise
                deployment.hashed, turn = False, replace(turn, follows=False)
                continue
            if deployment.artifact.reference_failure:  # Only now, so that a crash or a hang is named as one.
                raise BuildFailed(deployment.artifact.reference_failure)
            deployment.hashed = True
            self.seconds += outcome.seconds
            return outcome

    def release(self) -> None:
        self._workers.release(self.name, self._holder)

    async def _mend(self, deployment: Deployment, error: JobError) -> bool:
        """Whether the error was not the workload's, and its cause is gone."""
        if not isinstance(error, Unreachable):
            is_disputed = isinstance(error, WrongResult)
            return await self.repair(deployment) or (is_disputed and await self._settle(deployment))
        activity, self.activity = self.activity, "waiting for the device to come back"
        self.release()
        try:
            await self._await_return()
        except Unreachable as final:
            self.lost = final
            raise
        self.activity = activity
        return True

    async def repair(self, deployment: Deployment) -> bool:
        """Whether the cache had lost or damaged the artifact, which is then built again."""
        if deployment.request is None:
            return False
        before = deployment.artifact
        found = (await self.build(replace(deployment.request, reuse=Reuse.HASHED))).artifact
        if found.build_id == before.build_id:
            return False
        deployment.artifact = found
        return True

    async def _settle(self, deployment: Deployment) -> bool:
        """Give a model a reference in float64, and return whether it could have one and had none before."""
        request, reference = deployment.request, deployment.artifact.reference
        if not (request and reference and reference.is_network) or reference.noise or request.in_float64:
            return False
        try:
            settled = await self.build(replace(request, in_float64=True, log=None))
        except JobError:
            if self.lost:
                raise
            return False
        deployment.artifact, deployment.request = settled.artifact, settled.request
        return True

    async def _await_return(self) -> None:
        deadline = time.monotonic() + self.options.reconnect_seconds
        while True:
            try:
                facts = await self._workers.reach(self.name)
                break
            except Unreachable as error:
                if error.step in ("drained", "inventory") or time.monotonic() >= deadline:
                    raise
            await asyncio.sleep(RETRY_SECONDS)
        before = self.facts
        if (facts.platform, facts.cores, facts.threads) != (before.platform, before.cores, before.threads):
            raise Unreachable("probe", "it came back as another device; run `farm resume`")


def refuse_oversized(artifact: Artifact, facts: Facts) -> None:
    def refuse(need: str, needed: int, has: str, limit: int | None) -> None:
        if limit is not None and needed > limit:
            raise OutOfMemory(f"{need} {needed / 2**20:,.0f} MiB, but {has} {limit / 2**20:,.0f} MiB")

    if gpu := facts.platform.gpu:
        refuse("its tensors need", artifact.memory_bytes, "the GPU has", gpu.memory_bytes)
        refuse("one tensor needs", artifact.largest_tensor_bytes, "the most is", gpu.max_allocation_bytes)
    else:
        refuse("its tensors need", artifact.memory_bytes, "the device has", facts.memory_bytes)


def user_name() -> str:
    try:
        return os.environ.get("FARM_USER") or getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return "someone"
