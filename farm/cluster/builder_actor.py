"""The Builder actor: a pool of compiles, each forked from one warm process (fork_worker.py)."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from typing import Any, TypeVar

from farm.cluster.actor import Actor
from farm.core.artifact import Artifact, BuildRequest
from farm.core.errors import FarmError, WorkerLost
from farm.engines import versions
from farm.engines.fork_server import CompilerLost, ForkServer
from farm.engines.work import Work

T = TypeVar("T")


class BuilderActor(Actor[bool]):
    """Its configuration says whether to warm up before it is asked. A cached run never needs to."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        super().__init__(environment)
        self._fork_server = ForkServer()
        self._tasks: dict[str, asyncio.Task[Any]] = {}

    async def lookup(self, request: BuildRequest) -> Artifact | None:
        from farm.engines import cache

        try:
            return await asyncio.to_thread(cache.lookup, request)
        except (FarmError, OSError):  # The build meets the same trouble, and names it.
            return None

    async def work(self, work_id: str, work: Work[T]) -> T:
        task = asyncio.create_task(self._work(work))
        self._tasks[work_id] = task
        try:
            await asyncio.wait([task])
        finally:
            del self._tasks[work_id]
        if task.cancelled():
            raise WorkerLost("the work was cancelled")
        return task.result()

    async def cancel(self, work_id: str) -> None:
        if task := self._tasks.get(work_id):
            task.cancel()

    async def end_orphans(self, kind: str, successor: str) -> None:
        for work_id, task in self._tasks.items():
            if work_id.startswith(kind) and not work_id.startswith(successor):
                task.cancel()

    async def stop(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        self._fork_server.close()

    async def _apply(self) -> None:
        if self.config:
            self._fork_server.warm_up()
            await asyncio.to_thread(versions.loaded)  # Now, so that lookups name the code that builds.

    async def _work(self, work: Work[T]) -> T:
        try:
            return await self._fork_server.do(work)
        except CompilerLost as error:
            raise WorkerLost(str(error)) from None
