"""Carries out the jobs of one run: devices side by side, each device's jobs interleaved."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from farm.core import folders
from farm.core.artifact import Artifact, BuildRequest
from farm.core.errors import FarmError, InputError, JobError, Status, Unreachable
from farm.core.job import Job, RunOptions
from farm.core.platform import Facts
from farm.core.result import Result, Stopped
from farm.core.workload import Schedule
from farm.jobs.job_state import JobState
from farm.jobs.workers import Workers, refuse_oversized
from farm.results import leaving
from farm.workloads import identity

GROUP_SIZE = 8
"""Jobs interleaved at once. More would hold results back for long, and crowd the device's cache."""
MAX_LOSSES = 3


def groups(jobs: Sequence[Job]) -> Iterator[list[Job]]:
    """A workload's schedules always stay together."""
    group: list[Job] = []
    for _, variants in itertools.groupby(jobs, lambda job: job.workload.name):
        together = list(variants)
        if group and len(group) + len(together) > GROUP_SIZE:
            yield group
            group = []
        group += together
    if group:
        yield group


class Execution:
    def __init__(
        self,
        workers: Workers,
        user: str,
        jobs: Sequence[Job],
        options: RunOptions,
        first_group: int,
        record: Callable[[Result], None],
    ) -> None:
        self.activities: dict[str, str] = {}
        self._workers = workers
        self._user = user
        self._options = options
        self._record = record
        self._builds: dict[str, asyncio.Task[tuple[Artifact, str]]] = {}
        self._open: dict[int, JobState] = {}
        self._by_device: dict[str, list[list[JobState]]] = {}
        for device, its_jobs in itertools.groupby(sorted(jobs, key=_device), _device):
            numbered = enumerate(groups(list(its_jobs)), first_group)
            self._by_device[device] = [[JobState(job, options, n) for job in group] for n, group in numbered]
            self._open |= {t.job.number: t for group in self._by_device[device] for t in group}

    async def run(self) -> None:
        """When cancelled, it still records each job: with the processes that it has, or as cancelled."""
        try:
            async with asyncio.TaskGroup() as devices:
                for name, states in self._by_device.items():
                    devices.create_task(self._run_device(name, states))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        except asyncio.CancelledError:
            for state in list(self._open.values()):
                cancelled = state.failed(Status.CANCELLED, "the run was cancelled")
                self._close(state.finished(Stopped.INTERRUPTED) if state.processes else cancelled)
            raise
        finally:
            for build in self._builds.values():
                if not build.cancel() and not build.cancelled():
                    build.exception()

    def _close(self, result: Result) -> None:
        del self._open[result.job]
        self._record(result)

    async def _run_device(self, name: str, states: list[list[JobState]]) -> None:
        everything = [state for group in states for state in group]
        try:
            self.activities[name] = "connecting"
            for state in everything:
                state.device = self._workers.device(name)
            facts = await self._workers.ready(name)
            builds = {state.job.number: self._start_build(state.job, facts) for state in everything}
            for group in states:
                for state in group:
                    state.facts = facts
                    self.activities[name] = f"compiling {state.job.workload.name} ({state.job.schedule})"
                    await self._take_build(state, facts, *builds[state.job.number])
                await self._interleave(name, facts, group)
        except (JobError, InputError) as error:
            status = error.status if isinstance(error, JobError) else Status.UNSUPPORTED
            for state in everything:
                if state.job.number in self._open:
                    self._close(state.failed(status, str(error)))
        finally:
            del self.activities[name]

    def _start_build(self, job: Job, facts: Facts) -> tuple[asyncio.Task[tuple[Artifact, str]], bool]:
        """The build, and whether another job had asked for it first."""
        key = repr((job.workload.definition, job.schedule, facts.platform))
        shared = key in self._builds
        if not shared:
            self._builds[key] = asyncio.create_task(self._build(job, facts))
        return self._builds[key], shared

    async def _build_again(self, state: JobState, facts: Facts) -> None:
        """The cache was emptied, or a long sweep pushed this artifact out of it."""
        build = self._builds[f"again {state.job.number}"] = asyncio.create_task(self._build(state.job, facts))
        await self._take_build(state, facts, build, shared=False)

    async def _build(self, job: Job, facts: Facts) -> tuple[Artifact, str]:
        records = folders.records() if job.schedule is Schedule.TUNED else None
        request = BuildRequest(job.workload, job.schedule, facts.platform, records=records)
        artifact = await self._workers.build(request, self._options.build_timeout_seconds)
        with contextlib.suppress(FarmError, OSError):  # Its file went away after the build.
            return artifact, await asyncio.to_thread(identity.digest, request.workload)
        return artifact, ""

    async def _take_build(
        self, state: JobState, facts: Facts, build: asyncio.Task[tuple[Artifact, str]], shared: bool
    ) -> None:
        try:
            artifact, state.digest = await asyncio.shield(build)
            state.artifact = replace(artifact, cached=artifact.cached or shared)
            refuse_oversized(artifact, facts)
        except FarmError as error:
            status = error.status if isinstance(error, JobError) else Status.BUILD_FAILED
            self._close(state.failed(status, str(error)))

    async def _interleave(self, name: str, facts: Facts, group: list[JobState]) -> None:
        for turn in itertools.count():
            waiting = [state for state in group if state.job.number in self._open]
            if not waiting:
                return
            # Back and forth, so that neither of two variants is always the one that goes first.
            for state in waiting[:: -1 if turn % 2 else 1]:
                if state.job.number in self._open:
                    await self._measure(name, facts, state, turn)
                    self._close_finished(group)

    def _close_finished(self, group: list[JobState]) -> None:
        waiting = [state for state in group if state.job.number in self._open]
        reasons = leaving([state.processes for state in waiting], self._options.sampling)
        for state, reason in zip(waiting, reasons, strict=True):
            if reason:
                self._close(state.finished(reason))

    async def _measure(self, name: str, facts: Facts, state: JobState, number: int) -> None:
        job = state.job
        assert state.artifact
        rehash = number == 0
        while True:
            self.activities[name] = f"timing {job.workload.name} ({job.schedule}), process {number + 1}"
            try:
                turn = await self._workers.measure(
                    name, state.artifact, state.next_task(), self._user, state.next_options(), rehash
                )
            except JobError as error:
                state.losses += 1
                if state.losses < MAX_LOSSES and not state.artifact.folder.exists():
                    await self._build_again(state, facts)
                    if job.number in self._open:
                        continue
                    return None
                if not isinstance(error, Unreachable) or state.losses == MAX_LOSSES:
                    return self._close(state.failed(error.status, str(error)))
                self.activities[name] = "waiting for the device to come back"
                rehash = True
                if (
                    await self._workers.ready(name, self._options.reconnect_seconds)
                ).platform != facts.platform:
                    raise Unreachable("probe: it came back as another device; run `farm resume`") from None
                continue
            return state.add(turn, number)


def _device(job: Job) -> str:
    return job.device
