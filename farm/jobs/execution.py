"""Carries out the jobs of one run: devices side by side, each device's jobs interleaved."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from farm.core import folders
from farm.core.artifact import Artifact, BuildRequest, Reuse
from farm.core.errors import FarmError, InputError, JobError, Status
from farm.core.job import Job, RunOptions
from farm.core.platform import Facts
from farm.core.result import Result, Stopped
from farm.core.workload import Schedule
from farm.jobs.job_state import JobState
from farm.jobs.rotation import rotate
from farm.jobs.session import DeviceSession
from farm.jobs.workers import Workers
from farm.results import leaving

GROUP_SIZE = 8
"""Jobs interleaved at once. More would hold results back for long, and crowd the device's cache."""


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


@dataclass(frozen=True)
class _Build:
    request: BuildRequest
    task: asyncio.Task[Artifact]
    shared: bool
    """Whether another job had asked for it first."""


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
        self._sessions: dict[str, DeviceSession] = {}
        self._workers = workers
        self._user = user
        self._options = options
        self._record = record
        self._builds: dict[str, asyncio.Task[Artifact]] = {}
        self._open: dict[int, JobState] = {}
        self._by_device: dict[str, list[list[JobState]]] = {}
        for device, its_jobs in itertools.groupby(sorted(jobs, key=_device), _device):
            numbered = enumerate(groups(list(its_jobs)), first_group)
            self._by_device[device] = [[JobState(job, options, n) for job in group] for n, group in numbered]
            self._open |= {t.job.number: t for group in self._by_device[device] for t in group}

    @property
    def activities(self) -> dict[str, str]:
        return {name: session.activity for name, session in self._sessions.items()}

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
        session = self._sessions[name] = DeviceSession(self._workers, name, self._options, self._user)
        try:
            with session:
                for state in everything:
                    state.device = self._workers.device(name)
                facts = await session.ready()
                builds = {state.job.number: self._start_build(state.job, facts) for state in everything}
                for group in states:
                    for state in group:
                        await self._deploy(session, state, builds[state.job.number])
                    await self._interleave(session, group)
        except (JobError, InputError) as error:
            status = error.status if isinstance(error, JobError) else Status.UNSUPPORTED
            for state in everything:
                if state.job.number in self._open:
                    self._close(state.failed(status, str(error)))
        finally:
            del self._sessions[name]

    def _start_build(self, job: Job, facts: Facts) -> _Build:
        records = folders.records() if job.variant.schedule is Schedule.TUNED else None
        reuse = Reuse.NEVER if self._options.rebuild else Reuse.UNTOUCHED
        request = BuildRequest(job.workload, job.variant, facts.platform, records=records, reuse=reuse)
        key = repr((job.workload.definition, job.workload.snapshot, job.variant, facts.platform))
        shared = key in self._builds
        if not shared:
            self._builds[key] = asyncio.create_task(
                self._workers.build(request, self._options.build_timeout_seconds)
            )
        return _Build(request, self._builds[key], shared)

    async def _deploy(self, session: DeviceSession, state: JobState, build: _Build) -> None:
        state.facts = session.facts
        session.activity = f"compiling {state.job.workload.name} ({state.job.schedule})"
        try:
            artifact = await asyncio.shield(build.task)
            state.built = artifact = replace(artifact, cached=artifact.cached or build.shared)
            state.start(session.deploy(artifact, build.request))
        except FarmError as error:
            status = error.status if isinstance(error, JobError) else Status.BUILD_FAILED
            self._close(state.failed(status, str(error)))

    async def _interleave(self, session: DeviceSession, group: list[JobState]) -> None:
        states = {state.side: state for state in group if state.side}
        async for side in rotate(session, list(states)):
            if side.error:
                self._close(states[side].failed(side.error.status, str(side.error)))
            active = [each for each in states if not each.done]
            reasons = leaving([states[each].processes for each in active], self._options.sampling)
            for each, reason in zip(active, reasons, strict=True):
                if reason:
                    each.done = True
                    self._close(states[each].finished(reason))


def _device(job: Job) -> str:
    return job.device
