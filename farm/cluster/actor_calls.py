"""The steps of a job, as calls to the actors. Lost actors are retried here; lost devices are not."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from farm.cluster import transfer
from farm.cluster.builder_actor import BuilderActor
from farm.cluster.host_actor import Claim, HostActor, Readiness, Staged
from farm.cluster.roster import Post, Roster, silence
from farm.cluster.runner_actor import RunnerActor
from farm.cluster.start import has_site
from farm.core.artifact import Artifact, BuildRequest
from farm.core.channel import Ending
from farm.core.device import Device
from farm.core.errors import (
    BuildFailed,
    Crashed,
    InputError,
    JobError,
    OutOfMemory,
    TimedOut,
    Unreachable,
    WorkerLost,
)
from farm.core.job import RunOptions
from farm.core.platform import Facts, Platform
from farm.core.status import DeviceState
from farm.devices.gpu import device_index
from farm.engines.fork_worker import Work, resolving
from farm.jobs.workers import LeaseOutcome
from farm.measure.tasks import Measured, Place, ProfilingTask, SessionFailed, TimingTask

ACTOR_PATIENCE_SECONDS = 45.0
"""How long actors may keep failing before a job gives up on them."""
_OUT_OF_MEMORY = ("out of memory", "bad_alloc", "cannot allocate memory", "memoryerror")

T = TypeVar("T")


class ActorCalls:
    def __init__(self, roster: Callable[[], Roster], owner: str = "") -> None:
        """`owner` starts the ids of its claims and builds, so that a successor can end them."""
        self._owner = owner
        self._roster = roster
        self._resolved: dict[str, Platform] = {}
        self._transfers: dict[str, asyncio.Lock] = {}

    def post(self, name: str) -> Post:
        if (post := self._roster().posts.get(name)) is None:
            raise Unreachable("farm: it is no longer in the inventory")
        return post

    def device(self, name: str) -> Device:
        return self.post(name).device

    async def work(self, work: Work) -> Any:
        """Call a function in a process forked from the warm compiler."""

        async def once() -> Any:
            builder, work_id = self._roster().builder, self._owner + secrets.token_hex(8)
            try:
                return await builder.call(BuilderActor.work, work_id, work)
            except asyncio.CancelledError:
                builder.tell(BuilderActor.cancel, work_id)
                raise

        return await _outlasting(once, lambda error: BuildFailed(f"the Builder keeps failing: {error}"))

    async def build(self, request: BuildRequest, seconds: float) -> Artifact:
        found: Artifact | None = await _outlasting(
            lambda: self._roster().builder.call(BuilderActor.lookup, request),
            lambda error: BuildFailed(f"the Builder keeps failing: {error}"),
        )
        return found or await self.work(Work("farm.engines.tvm:build", (request,), seconds))

    async def ready(self, name: str, patience_seconds: float = 0.0) -> Facts:
        """Wait for a device to be up: for one fresh attempt to connect, and for more while patient."""
        deadline = time.monotonic() + patience_seconds
        device = self.post(name).device
        while True:
            if not await _site_is_up(device):
                if time.monotonic() >= deadline:
                    raise Unreachable(silence(device))
                await asyncio.sleep(1)
                continue
            readiness = await _outlasting(lambda: self._attempt(name), lambda _: Unreachable(silence(device)))
            status = readiness.status
            if readiness.misconfigured:
                raise InputError(device.locate((status.reason or "").removeprefix("probe: ")))
            if status.state is DeviceState.DRAINED:
                raise Unreachable(f"drained: run `farm undrain {name}`, then `farm resume`")
            if status.up:
                return await self._with_target(self.post(name).device, status.facts)
            if time.monotonic() >= deadline:
                quarantined = "; it is quarantined" if status.state is DeviceState.QUARANTINED else ""
                raise Unreachable(f"{status.reason}{quarantined}")
            await asyncio.sleep(1)

    async def measure(
        self,
        name: str,
        artifact: Artifact,
        task: TimingTask | ProfilingTask,
        user: str,
        options: RunOptions,
        rehash: bool = True,
    ) -> LeaseOutcome:
        """One lease. `options.cool_down_seconds` is what is left for this one."""
        device = self.post(name).device
        return await _outlasting(
            lambda: self._lease(self.post(name), artifact, task, user, options, rehash),
            lambda error: Unreachable(f"{silence(device)} ({error})"),
        )

    async def _attempt(self, name: str) -> Readiness:
        wake = True
        while True:
            readiness: Readiness | None = await self.post(name).host.call(HostActor.reach, name, wake)
            if readiness is None:
                await asyncio.sleep(0.2)
            elif not readiness.trying:
                return readiness
            wake = readiness is None

    async def _with_target(self, device: Device, facts: Facts | None) -> Facts:
        if device.target is None:
            assert facts
            return facts
        probed = facts.platform if facts else None
        key = repr((device.target, probed))
        if key not in self._resolved:
            try:
                self._resolved[key] = await self.work(resolving(device.target, probed))
            except InputError as error:
                raise InputError(device.locate(str(error))) from None
        return Facts.with_platform(facts, self._resolved[key])

    async def _lease(
        self,
        post: Post,
        artifact: Artifact,
        task: TimingTask | ProfilingTask,
        user: str,
        options: RunOptions,
        rehash: bool,
    ) -> LeaseOutcome:
        device = post.device
        if not await _site_is_up(device):
            raise Unreachable(silence(device))
        if device.site:
            artifact = await self._carry(post, artifact)
        claim = Claim(
            self._owner + secrets.token_hex(8),
            device.name,
            user,
            options.priority,
            artifact,
            rehash,
            options.cool_down_seconds,
        )
        try:
            staged: Staged = await post.host.call(HostActor.acquire, claim)
            folder = staged.delivery.folder if staged.delivery else None
            seconds = options.timeout_seconds
            place = Place(
                *staged.gateway, staged.ticket, seconds, device.backend, device_index(device), folder
            )
            started_at, start = time.time(), time.monotonic()
            measured: Measured = await post.runner.call(
                RunnerActor.perform, place, artifact, task, post.host, device.name
            )
        except SessionFailed as failure:
            ending: Ending | None = await post.host.call(HostActor.release, claim.id, False)
            raise _blame(failure, ending, artifact, options) from None
        except BaseException:
            post.host.tell(HostActor.release, claim.id, True)
            raise
        post.host.tell(HostActor.release, claim.id, False)
        sent = measured.bytes_uploaded + (staged.delivery.bytes_sent if staged.delivery else 0)
        return LeaseOutcome(measured, sent, staged.cooled_seconds, started_at, time.monotonic() - start)

    async def _carry(self, post: Post, artifact: Artifact) -> Artifact:
        """The artifact as it lies on the site's node."""
        async with self._transfers.setdefault(post.device.site or "", asyncio.Lock()):
            there: Artifact | None = await post.host.call(HostActor.holds, artifact)
            if there is None:
                for piece in transfer.pieces(artifact):
                    await post.host.call(HostActor.receive, piece)
                there = await post.host.call(HostActor.holds, artifact)
        if there is None:
            raise WorkerLost("the artifact did not arrive whole")
        return there


async def _site_is_up(device: Device) -> bool:
    return device.site is None or await asyncio.to_thread(has_site, device.site)


def _blame(
    failure: SessionFailed, ending: Ending | None, artifact: Artifact, options: RunOptions
) -> Exception:
    if ending is None or ending.how == "cancelled":
        return WorkerLost("the DeviceHost restarted, or the lease had lapsed")
    if ending.how == "lost":
        return Unreachable(ending.detail)
    if ending.how == "deadline":
        return TimedOut(f"it did not finish within {options.timeout_seconds:g} s; see --timeout")
    cause = ending.detail if ending.how == "crashed" else str(failure)
    if any(words in cause.lower() for words in _OUT_OF_MEMORY):
        return OutOfMemory(f"its tensors need at least {artifact.memory_bytes / 2**20:,.0f} MiB: {cause}")
    return Crashed(cause)


async def _outlasting(attempt: Callable[[], Awaitable[T]], give_up: Callable[[WorkerLost], JobError]) -> T:
    deadline = None
    while True:
        start = time.monotonic()
        try:
            return await attempt()
        except WorkerLost as error:
            if time.monotonic() - start > ACTOR_PATIENCE_SECONDS:
                deadline = None  # It worked for a good while, so this is a new failure.
            deadline = deadline or time.monotonic() + ACTOR_PATIENCE_SECONDS
            if time.monotonic() > deadline:
                raise give_up(error) from None
            await asyncio.sleep(0.5)
