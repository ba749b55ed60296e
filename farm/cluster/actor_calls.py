"""The steps of a job, as calls to the actors. Lost actors are retried here; lost devices are not."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

from farm.cluster import transfer
from farm.cluster.host_actor import HostActor, Readiness
from farm.cluster.remote import Remote, has_site
from farm.cluster.retrying import outlasting
from farm.cluster.roster import Post, Roster, silence
from farm.cluster.runner_actor import DEVICES_PER_RUNNER, RunnerActor
from farm.core.errors import (
    ArtifactLost,
    Crashed,
    InputError,
    JobError,
    OutOfMemory,
    TimedOut,
    Unreachable,
    WorkerLost,
)
from farm.core.lab.channel import Ending
from farm.core.lab.claim import Claim
from farm.core.lab.device import Device, Local
from farm.core.lab.platform import Facts, Platform
from farm.core.lab.status import DeviceState
from farm.core.runs.artifact import Artifact, BuildRequest
from farm.devices.gpu import device_index
from farm.engines.work import Work, resolving
from farm.jobs.waiting import ASK_SECONDS
from farm.jobs.workers import LeaseOutcome
from farm.measure.tasks import AllocationFailed, Place, SessionFailed, Task
from farm.results.storage import logs

ROOM_SECONDS = 0.1

T = TypeVar("T")


class ActorCalls:
    """The `Workers` of a real farm."""

    def __init__(
        self, roster: Callable[[], Roster], check: Callable[[], None] = lambda: None, owner: str = ""
    ) -> None:
        """`check` raises once the farm is gone. `owner` starts the ids of its claims, so that a
        successor can end them."""
        self._owner = owner
        self._roster = roster
        self._check = check
        self._using: Counter[str] = Counter()
        self._sessions: Counter[Remote[RunnerActor]] = Counter()
        self._resolved: dict[str, Platform] = {}
        self._transfers: dict[str, asyncio.Lock] = {}

    @property
    def in_use(self) -> frozenset[str]:
        return frozenset(+self._using.copy())

    def device(self, name: str) -> Device:
        return self.post(name).device

    @contextlib.contextmanager
    def using(self, name: str) -> Iterator[None]:
        self._using[name] += 1
        try:
            yield
        finally:
            self._using[name] -= 1

    async def reach(self, name: str, despite_drain: bool = False) -> Facts:
        device = self.device(name)
        readiness = await outlasting(lambda: self._attempt(name), lambda _: silence(device), self._check)
        status, fault = readiness.status, readiness.fault or silence(device)
        if readiness.misconfigured:
            raise InputError(device.locate(fault.detail))
        if (status.state is DeviceState.DRAINED or status.draining) and not despite_drain:
            raise Unreachable("drained", f"run `farm undrain {name}`, then `farm resume`")
        if status.state is DeviceState.QUARANTINED:
            raise Unreachable(fault.step, f"{fault.detail}; it is quarantined")
        if not status.up:
            raise fault
        return await self._with_target(self.device(name), status.facts)

    async def work(self, work: Work[T]) -> T:
        return await self._roster().builder.work(work)

    async def build(self, request: BuildRequest, seconds: float) -> Artifact:
        return await self._roster().builder.build(request, seconds)

    async def measure(self, claim: Claim, task: Task) -> LeaseOutcome:
        silent = silence(self.device(claim.device))
        return await outlasting(
            lambda: self._lease(self.post(claim.device), claim, task),
            lambda error: Unreachable(silent.step, f"{silent.detail} ({error})"),
            self._check,
        )

    async def hindrance(self, name: str | None, user: str) -> str | None:
        posts = self._roster().posts
        here = (
            each
            for each, post in posts.items()
            if isinstance(post.device.address, Local) and not post.device.site
        )
        for each in here if name is None else {name} & posts.keys():
            with contextlib.suppress(WorkerLost, TimeoutError):
                found = await asyncio.wait_for(
                    posts[each].host.ask(HostActor.hindrance, each, user, name is None), ASK_SECONDS
                )
                if found:
                    return found if name else f"{found}; nothing compiles beside a lease of this machine"
        return None

    def release(self, name: str, holder: str) -> None:
        if post := self._roster().posts.get(name):
            post.host.tell(HostActor.release, name, holder)

    def post(self, name: str) -> Post:
        if (post := self._roster().posts.get(name)) is None:
            raise Unreachable("inventory", "the device is no longer in it")
        return post

    async def _attempt(self, name: str) -> Readiness:
        wake = True
        while True:
            post = self.post(name)
            await _require_site(post.device)
            readiness = await post.host.call(HostActor.reach, name, wake)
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

    async def _lease(self, post: Post, claim: Claim, task: Task) -> LeaseOutcome:
        """On the Runner with the fewest sessions, once one has room."""
        while True:
            runners = self._roster().runners[post.device.site or ""]
            if self._sessions[runner := min(runners, key=self._sessions.__getitem__)] < DEVICES_PER_RUNNER:
                break
            await asyncio.sleep(ROOM_SECONDS)
        self._sessions[runner] += 1
        try:
            return await self._lease_on(runner, post, claim, task)
        finally:
            self._sessions[runner] -= 1

    async def _lease_on(
        self, runner: Remote[RunnerActor], post: Post, claim: Claim, task: Task
    ) -> LeaseOutcome:
        device, claim_id = post.device, self._owner + secrets.token_hex(8)
        await _require_site(device)
        if device.site:
            claim = replace(claim, artifact=await self._carry(post, claim))
        try:
            staged = await post.host.call(HostActor.acquire, claim_id, claim)
            folder = staged.delivery.folder if staged.delivery else None
            runtime = claim.artifact.runtime
            own_runtime = device.own_runtime(runtime.engine) if runtime else None
            place = Place(
                *staged.gateway,
                staged.ticket,
                claim.timeout_seconds,
                device.backend,
                device_index(device),
                folder,
                staged.runtime.folder if staged.runtime else own_runtime,
            )
            started_at, start = time.time(), time.monotonic()
            measured = await runner.call(
                RunnerActor.perform, place, claim.artifact, task, post.host, device.name
            )
        except SessionFailed as failure:
            raise _blame(failure, await _end(post, claim_id, claim), claim) from None
        except JobError:
            await _end(post, claim_id, claim)
            raise
        except BaseException:
            post.host.tell(HostActor.end, claim_id, True)
            raise
        seconds = time.monotonic() - start
        await _end(post, claim_id, claim)
        sent = measured.bytes_uploaded + sum(
            each.bytes_sent for each in (staged.delivery, staged.runtime) if each
        )
        return LeaseOutcome(measured, sent, staged.cooled_seconds, started_at, seconds, staged.back_to_back)

    async def _carry(self, post: Post, claim: Claim) -> Artifact:
        """The artifact as it lies on the site's node."""
        async with self._transfers.setdefault(post.device.site or "", asyncio.Lock()):
            there = await post.host.call(HostActor.holds, claim.artifact, claim.rehash)
            if there is None:
                for piece in transfer.pieces(claim.artifact):
                    await post.host.call(HostActor.receive, piece)
                there = await post.host.call(HostActor.holds, claim.artifact, True)
        if there is None:
            raise ArtifactLost("the artifact did not arrive whole at its site")
        return there


async def _end(post: Post, claim_id: str, claim: Claim) -> Ending | None:
    ending = await post.host.call(HostActor.end, claim_id, False)
    if ending and ending.output:
        await asyncio.to_thread(logs.append, claim.log, f"{ending.output}\n".encode(errors="replace"))
    return ending


async def _require_site(device: Device) -> None:
    if device.site and not await asyncio.to_thread(has_site, device.site):
        raise silence(device)


def _blame(failure: SessionFailed, ending: Ending | None, claim: Claim) -> Exception:
    if ending is None or ending.how == "cancelled":
        return WorkerLost("the DeviceHost restarted, or the lease had lapsed")
    if ending.fault:
        return ending.fault
    if ending.how == "deadline":
        return TimedOut(f"it did not finish within {claim.timeout_seconds:g} s; see --timeout")
    cause = ending.detail if ending.how == "crashed" else str(failure)
    if ending.out_of_memory or isinstance(failure, AllocationFailed):
        return OutOfMemory(
            f"its tensors need at least {claim.artifact.memory_bytes / 2**20:,.0f} MiB: {cause}"
        )
    return Crashed(cause)
