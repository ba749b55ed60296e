"""The Builder: the artifact cache and the fork server, in the process that runs the farm.

It is no Ray actor, so that it can read a run's sources and import TVM while Ray is still starting.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from farm.core.errors import FarmError
from farm.core.runs.artifact import Artifact, BuildRequest
from farm.core.system.socket_calls import Caller
from farm.engines.fork_server import CompilerLost, ForkServer
from farm.engines.work import Work, building, importing

ATTEMPTS = 3

T = TypeVar("T")


class Builder:
    def __init__(self) -> None:
        # Taken now, because Ray's start gives this process another HOME for a moment.
        self._fork_server = ForkServer(dict(os.environ))
        self._warming: asyncio.Task[None] | None = None

    async def warm_up(self) -> None:
        """Begin to import the compiler, and return at once."""
        self._warming = self._warming or asyncio.create_task(self.work(importing()))

    async def work(self, work: Work[T]) -> T:
        """Do it in a fork of the compiler's process. Cancelling this kills the fork."""
        for _ in range(ATTEMPTS - 1):
            with contextlib.suppress(CompilerLost):
                return await self._fork_server.do(work)
        return await self._fork_server.do(work)

    async def build(self, request: BuildRequest, seconds: float) -> Artifact:
        from farm.engines import cache

        with contextlib.suppress(FarmError, OSError):  # The build meets the same trouble, and names it.
            if found := await asyncio.to_thread(cache.lookup, request):
                return found
        return await self.work(building(request, seconds))

    def close(self) -> None:
        self._fork_server.close()


@dataclass(frozen=True)
class BuilderSocket:
    """The Builder, as the Coordinator reaches it. The work of a Coordinator that dies ends with it."""

    path: Path

    async def work(self, work: Work[T]) -> T:
        with contextlib.closing(await Caller.open(self.path)) as caller:
            return await caller.proxy(Builder).work(work)

    async def build(self, request: BuildRequest, seconds: float) -> Artifact:
        with contextlib.closing(await Caller.open(self.path)) as caller:
            return await caller.proxy(Builder).build(request, seconds)
