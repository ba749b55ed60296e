"""The Coordinator actor: carries out runs, and writes their results.

All it knows of a run is in the store. After its restart a client starts the run again, and only
the jobs without a result are done.
"""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field

from farm.cluster.actor import Actor
from farm.cluster.actor_calls import ActorCalls
from farm.cluster.builder_actor import BuilderActor
from farm.cluster.host_actor import HostActor
from farm.cluster.roster import Roster
from farm.core.errors import FarmError
from farm.core.job import Plan, Progress
from farm.core.result import Result, RunState
from farm.jobs import control_files
from farm.jobs.execution import Execution
from farm.results import Store

TICK_SECONDS = 0.25
REMEMBER_SECONDS = 60.0
_OWNER = "coordinator-"


@dataclass
class _Active:
    plan: Plan
    done_before: int
    execution: Execution
    results: list[Result]
    task: asyncio.Task[None] = field(init=False)
    cancelled: asyncio.Event = field(default_factory=asyncio.Event)


class CoordinatorActor(Actor[Roster]):
    def __init__(self, environment: Mapping[str, str]) -> None:
        super().__init__(environment)
        self._owner = f"{_OWNER}{secrets.token_hex(4)}-"
        self._workers = ActorCalls(lambda: self.config, self._owner)
        self._runs: dict[str, _Active] = {}

    async def roster(self) -> Roster:
        await self._configured.wait()
        return self.config

    async def start(self, run_id: str, plan: Plan, user: str, reopen: bool) -> None:
        await self._configured.wait()
        with contextlib.ExitStack() as held:
            store = held.enter_context(Store())
            try:
                held.enter_context(control_files.running(run_id, reopen))
            except OSError as error:
                raise FarmError(f"cannot write {error.filename}: {error.strerror}") from None
            store.create_run(plan, run_id)
            if reopen:
                store.reopen(run_id)
            stored = store.run(run_id)
            done = stored.results
            numbers = {result.job for result in done}
            results: list[Result] = []

            def record(result: Result) -> None:
                store.add_result(run_id, result)
                results.append(result)

            missing = [job for job in plan.jobs if job.number not in numbers]
            first_group = max((result.group + 1 for result in done), default=0)
            execution = Execution(self._workers, user, missing, plan.options, first_group, record)
            active = self._runs[run_id] = _Active(plan, len(done), execution, results)
            if stored.state is RunState.CANCELLED:
                active.cancelled.set()
            active.task = self._spawn(self._carry_out(run_id, active, store, held.pop_all()))

    async def progress(self, run_id: str, seen: int) -> Progress | None:
        """With the results after the first `seen`. None for a run that this process does not know."""
        if (active := self._runs.get(run_id)) is None:
            return None
        await asyncio.wait([active.task], timeout=TICK_SECONDS)
        if active.task.done():
            active.task.result()
        return Progress(
            run_id,
            active.done_before + len(active.results),
            len(active.plan.jobs),
            dict(active.execution.activities),
            tuple(active.results[seen:]),
            active.task.done(),
        )

    async def cancel(self, run_id: str) -> None:
        if active := self._runs.get(run_id):
            active.cancelled.set()
            await asyncio.wait([active.task])

    async def stop(self) -> None:
        await asyncio.gather(*map(self.cancel, list(self._runs)))

    async def _apply(self) -> None:
        """A predecessor's hung kernel or build would keep its machine until its own deadline."""
        self.config.builder.tell(BuilderActor.end_orphans, _OWNER, self._owner)
        for host in self.config.hosts:
            host.tell(HostActor.end_orphans, _OWNER, self._owner)

    def _report(self) -> frozenset[str]:
        """The devices that runs are using."""
        return frozenset(name for active in self._runs.values() for name in active.execution.activities)

    async def _carry_out(
        self, run_id: str, active: _Active, store: Store, held: contextlib.ExitStack
    ) -> None:
        try:
            with held:
                work = asyncio.create_task(active.execution.run())
                cancelled = asyncio.create_task(active.cancelled.wait())
                held.callback(cancelled.cancel)
                await asyncio.sleep(0)  # Once it has begun, cancelling it records every job.
                while not (work.done() or cancelled.done() or control_files.cancel_wanted(run_id)):
                    await asyncio.wait(
                        [work, cancelled], timeout=TICK_SECONDS, return_when=asyncio.FIRST_COMPLETED
                    )
                work.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await work
                store.set_state(run_id, RunState.CANCELLED if work.cancelled() else RunState.FINISHED)
        finally:
            asyncio.get_running_loop().call_later(REMEMBER_SECONDS, self._forget, run_id, active)

    def _forget(self, run_id: str, active: _Active) -> None:
        if self._runs.get(run_id) is active:
            del self._runs[run_id]
