"""Carries out the jobs of one run: devices side by side, each device's jobs interleaved."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from farm.core.errors import FarmError, FarmStopped, InputError, JobError, Status
from farm.core.runs.job import Job, Plan
from farm.core.runs.result import Result, Stopped
from farm.engines.kept import Provenance
from farm.jobs.deploying import Deployer
from farm.jobs.first_wrong_node import explained
from farm.jobs.job_state import JobState
from farm.jobs.layer_check import LayerChecks
from farm.jobs.rotation import rotate
from farm.jobs.scoring import scored
from farm.jobs.session import DeviceSession
from farm.jobs.workers import Workers
from farm.results.analysis.stopping import leaving, pair_leaving

GROUP_SIZE = 8
"""Jobs interleaved at once. More would hold results back for long, and crowd the device's cache."""


def groups(jobs: Sequence[Job]) -> Iterator[list[Job]]:
    """A workload's variants always stay together."""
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
        run_id: str,
        plan: Plan,
        done: Sequence[Result],
        record: Callable[[Result], None],
    ) -> None:
        """Of the plan's jobs that are not `done`."""
        self._sessions: dict[str, DeviceSession] = {}
        self._workers = workers
        self._user = user
        self._plan = plan
        self._record = record
        self._deployer = Deployer(workers, run_id, plan)
        self._layers = LayerChecks()
        self._ratios = sum(bool(job.variant.kept) for job in plan.jobs)
        self._open: dict[int, JobState] = {}
        self._untimed: dict[int, JobState] = {}
        """Jobs whose kept artifact equals the new one, by the job that times it."""
        self._by_device: dict[str, list[list[JobState]]] = {}
        numbers = {result.job for result in done}
        first_group = max((result.group + 1 for result in done), default=0)
        missing = sorted((job for job in plan.jobs if job.number not in numbers), key=_device)
        for device, its_jobs in itertools.groupby(missing, _device):
            self._by_device[device] = [
                [
                    JobState(job, plan.options, Provenance.of(job, plan), number, plan.scenario)
                    for job in group
                ]
                for number, group in enumerate(groups(list(its_jobs)), first_group)
            ]
            self._open |= {t.job.number: t for group in self._by_device[device] for t in group}

    @property
    def activities(self) -> dict[str, str]:
        return {name: session.wait.text or session.activity for name, session in self._sessions.items()}

    async def run(self) -> None:
        """When cancelled, it still records each job: with the processes that it has, or as cancelled."""
        try:
            async with asyncio.TaskGroup() as devices:
                for name, states in self._by_device.items():
                    devices.create_task(self._run_device(name, states))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        except asyncio.CancelledError:
            while state := next(iter(self._open.values()), None):
                cancelled = state.failed(Status.CANCELLED, "the run was cancelled")
                self._close(state.finished(Stopped.INTERRUPTED) if state.processes else cancelled)
            raise
        finally:
            self._deployer.close()

    def _close(self, result: Result) -> None:
        del self._open[result.job]
        self._record(result)
        if untimed := self._untimed.pop(result.job, None):
            self._close(untimed.same_as(result))

    async def _run_device(self, name: str, states: list[list[JobState]]) -> None:
        everything = [state for group in states for state in group]
        session = self._sessions[name] = DeviceSession(self._workers, name, self._plan.options, self._user)
        try:
            with session:
                for state in everything:
                    state.device = self._workers.device(name)
                facts = await session.ready()
                for state in everything:
                    self._deployer.start_build(state.job, session.device, facts)
                for group in states:
                    for state in group:
                        await self._deploy(session, state)
                    await self._interleave(session, group)
        except (JobError, InputError) as error:
            status = error.status if isinstance(error, JobError) else Status.UNSUPPORTED
            for state in everything:
                if state.job.number in self._open:
                    self._close(state.failed(status, str(error)))
        finally:
            del self._sessions[name]

    async def _deploy(self, session: DeviceSession, state: JobState) -> None:
        try:
            await self._deployer.deploy(session, state)
            if state.side:
                state.warnings += await self._layers.verify(session, state.side.deployment)
        except FarmStopped:
            raise
        except FarmError as error:
            if session.lost:
                raise
            status = error.status if isinstance(error, JobError) else Status.BUILD_FAILED
            self._close(state.failed(status, str(error)))
            state.side = None

    async def _interleave(self, session: DeviceSession, group: list[JobState]) -> None:
        for new, kept in _new_and_kept([state for state in group if state.side]):
            new.compared = kept.compared = True
            if new.side and kept.built and new.side.deployment.artifact.digest == kept.built.digest:
                self._untimed[new.job.number], kept.side = kept, None
        states = {state.side: state for state in group if state.side}
        timed: list[tuple[JobState, Stopped]] = []
        async for side in rotate(session, list(states)):
            if side.error:
                text = await explained(session, side.deployment.request, side.error)
                self._close(states[side].failed(side.error.status, text))
            elif side.rounds == 1 and (request := side.deployment.request) and request.in_float64:
                await self._deployer.keep(session, states[side], side.deployment)  # With its new reference.
            active = [each for each in states if not each.done]
            for each, reason in zip(active, self._leaving([states[each] for each in active]), strict=True):
                if reason:
                    each.done = True
                    if states[each].awaits_scoring:
                        timed.append((states[each], reason))
                    else:
                        self._close(states[each].finished(reason))
        # Only now, so that no lease comes between two processes that are compared.
        for state, reason in timed:
            await self._score(session, state, reason)

    async def _score(self, session: DeviceSession, state: JobState, stopped: Stopped) -> None:
        assert state.side
        try:
            state.scored = await scored(session, state.side.deployment, state.job, state.threads)
        except JobError as error:
            if session.lost:
                raise
            self._close(state.failed(error.status, str(error)))
        else:
            self._close(state.finished(stopped))

    def _leaving(self, active: list[JobState]) -> list[Stopped | None]:
        """A new artifact and its kept one leave together, once their comparison is settled."""
        sampling, percent = self._plan.options.sampling, self._plan.regression_percent
        found = leaving([state.processes for state in active], sampling)
        reasons = {state.job.number: reason for state, reason in zip(active, found, strict=True)}
        for new, kept in _new_and_kept(active):
            reason = reasons[kept.job.number] and reasons[new.job.number]
            if new.rounds != kept.rounds:
                reason = None
            elif reason and (percent is not None or not sampling.is_exact):
                reason = pair_leaving(kept.processes, new.processes, sampling, percent, self._ratios)
            reasons[new.job.number] = reasons[kept.job.number] = reason
        return list(reasons.values())


def _new_and_kept(states: Sequence[JobState]) -> list[tuple[JobState, JobState]]:
    return [
        (new, kept)
        for new, kept in itertools.pairwise(states)
        if kept.job.variant.kept
        and (new.job.workload, new.job.variant) == (kept.job.workload, replace(kept.job.variant, kept=None))
    ]


def _device(job: Job) -> str:
    return job.device
