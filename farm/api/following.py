"""The client's side of a run: start it, and follow it."""

from __future__ import annotations

import asyncio
import contextlib
import logging

from farm.api.connection import Connection
from farm.cluster.retrying import watched
from farm.core.errors import FarmError, FarmStopped, WorkerLost
from farm.core.runs.job import Plan, Progress
from farm.jobs.session import user_name

MAX_ATTEMPTS = 120

log = logging.getLogger("farm")


class Follower:
    def __init__(self, connection: Connection, run_id: str, plan: Plan, reopen: bool) -> None:
        self._connection = connection
        self._run_id = run_id
        self._plan = plan
        self._reopen = reopen
        self._started = False
        self._seen = 0
        self._waiting: str | None = None

    async def next(self) -> Progress:
        progress = await watched(self._ask(), self._connection.check)
        if progress.waiting not in (None, self._waiting):
            log.warning("%s", progress.waiting)
        self._waiting = progress.waiting
        # Only once the store has it: a Coordinator that is restarted before then must reopen the run too.
        self._reopen &= not (progress.done or progress.activities)
        return progress

    async def _ask(self) -> Progress:
        """A restarted Coordinator has forgotten the run, and is asked again."""
        for _ in range(MAX_ATTEMPTS):
            self._connection.check()
            try:
                if not self._started:
                    user = f"{user_name()}, run {self._run_id}"
                    await self._connection.farm.start_run(self._run_id, self._plan, user, self._reopen)
                    self._started, self._seen = True, 0
                progress = await self._connection.farm.progress(self._run_id, self._seen)
            except WorkerLost:
                await asyncio.sleep(0.5)
                continue
            if progress:
                self._seen += len(progress.new_results)
                return progress
            self._started = False
        raise FarmError(f"the Coordinator keeps failing; `farm resume {self._run_id}` continues the run")

    async def cancel(self) -> None:
        with contextlib.suppress(WorkerLost, FarmStopped, TimeoutError):
            await asyncio.wait_for(self._connection.farm.cancel_run(self._run_id), 3)
