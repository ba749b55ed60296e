"""The Builder, and the devices of one target, as a search uses them."""

from __future__ import annotations

import asyncio
import threading
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

from farm.core.errors import FarmError, Unreachable
from farm.core.runs.artifact import Artifact
from farm.core.system.loop import Loop
from farm.engines.work import work
from farm.jobs.session import DeviceSession
from farm.jobs.workers import LeaseOutcome, Workers
from farm.measure.tasks import TimingTask

T = TypeVar("T")


class NoDevicesLeft(FarmError):
    pass


class Pool:
    def __init__(self, workers: Workers, loop: Loop, sessions: Sequence[DeviceSession]) -> None:
        self.options = sessions[0].options
        self.facts = sessions[0].facts
        self.platform = self.facts.platform
        self.all_sessions = sessions
        self.trials_by_device: Counter[str] = Counter()
        self.stopped = threading.Event()
        self._workers = workers
        self._loop = loop
        self._started: set[Future[Any]] = set()
        self._idle = list(self.sessions)
        self._changed = asyncio.Condition()
        self._wanted = 0

    @property
    def sessions(self) -> list[DeviceSession]:
        """Without those whose device was lost for good."""
        return [session for session in self.all_sessions if not session.lost]

    @property
    def losses(self) -> list[str]:
        return [f"{session.name} was lost: {session.lost}" for session in self.all_sessions if session.lost]

    def start(self, step: Coroutine[Any, Any, T]) -> Future[T]:
        """From any thread. Once the pool is stopped, each future is cancelled."""
        future = self._loop.start(step)
        self._started.add(future)
        future.add_done_callback(self._started.discard)
        if self.stopped.is_set():
            future.cancel()
        return future

    def wait(self, step: Coroutine[Any, Any, T]) -> T:
        return self.start(step).result()

    def stop(self) -> None:
        self.stopped.set()
        for future in self._started.copy():
            future.cancel()

    def pause(self, seconds: float = 0.0) -> None:
        """Raises CancelledError once the pool is stopped."""
        if self.stopped.wait(seconds):
            raise CancelledError

    def require_devices(self) -> None:
        if not self.sessions:
            raise NoDevicesLeft("; ".join(self.losses))

    async def work(self, function: Callable[..., T], *arguments: object, seconds: float | None = None) -> T:
        """Call a module's function in a fork of the Builder's compiler."""
        limit = seconds or self.options.build_timeout_seconds
        return await self._workers.work(work(function, *arguments, seconds=limit))

    async def measure(
        self, artifact: Artifact, plan: Callable[[], tuple[TimingTask, float | None]], trial: bool = False
    ) -> LeaseOutcome:
        """On the first free device, and on another should that be lost.

        `plan` gives the task and its time limit once there is a device, for both follow the trials before.
        """
        while True:
            session = await self._take()
            try:
                deployment = session.deploy(artifact)
                # Hashing a bundle anew for each of its trials would cost more than they do.
                deployment.hashed = True
                task, seconds = plan()
                return await session.measure(deployment, task, timeout_seconds=seconds)
            except Unreachable:
                if not session.lost:
                    raise
            finally:
                self.trials_by_device[session.name] += trial and not session.lost
                await self._give_back(session)

    async def _take(self) -> DeviceSession:
        self._wanted += 1
        try:
            async with self._changed:
                await self._changed.wait_for(lambda: any(not s.lost for s in self._idle) or not self.sessions)
                self.require_devices()
                self._idle.remove(session := next(each for each in self._idle if not each.lost))
                return session
        finally:
            self._wanted -= 1

    async def _give_back(self, session: DeviceSession) -> None:
        if not self._wanted:
            session.release()
        async with self._changed:
            self._idle.append(session)
            self._changed.notify_all()
