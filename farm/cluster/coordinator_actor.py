"""The Coordinator actor: carries out runs, and knows which devices are in use."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Mapping

from farm.cluster.actor import Actor
from farm.cluster.actor_calls import ActorCalls
from farm.cluster.host_actor import HostActor
from farm.cluster.roster import Roster
from farm.core.runs.job import Plan, Progress
from farm.jobs.active_run import ActiveRun

REMEMBER_SECONDS = 60.0
_OWNER = "coordinator-"


class CoordinatorActor(Actor[Roster]):
    def __init__(self, environment: Mapping[str, str]) -> None:
        super().__init__(environment)
        self._owner = f"{_OWNER}{secrets.token_hex(4)}-"
        self._workers = ActorCalls(lambda: self.config, owner=self._owner)
        self._runs: dict[str, ActiveRun] = {}

    async def start(self, run_id: str, plan: Plan, user: str, reopen: bool) -> None:
        await self._configured.wait()
        run = self._runs[run_id] = ActiveRun(self._workers, run_id, plan, user, reopen)
        later = asyncio.get_running_loop().call_later
        run.task.add_done_callback(lambda _: later(REMEMBER_SECONDS, self._forget, run_id, run))

    async def progress(self, run_id: str, seen: int) -> Progress | None:
        """None for a run that this process does not know."""
        return await self._runs[run_id].progress(seen) if run_id in self._runs else None

    async def cancel(self, run_id: str) -> None:
        if run := self._runs.get(run_id):
            await run.cancel()

    async def stop(self) -> None:
        await asyncio.gather(*map(self.cancel, list(self._runs)))

    async def _apply(self) -> None:
        """A predecessor's hung kernel would keep its machine until its own deadline."""
        for host in self.config.hosts:
            host.tell(HostActor.end_orphans, _OWNER, self._owner)

    def _report(self) -> frozenset[str]:
        return self._workers.in_use

    def _forget(self, run_id: str, run: ActiveRun) -> None:
        if self._runs.get(run_id) is run:
            del self._runs[run_id]
