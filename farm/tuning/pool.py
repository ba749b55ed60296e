"""The Builders, and the devices of one target, as a search uses them."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from concurrent.futures import CancelledError, Future
from dataclasses import replace
from typing import Any, TypeVar

from farm.core.artifact import Artifact
from farm.core.errors import FarmError, Unreachable
from farm.core.job import RunOptions
from farm.core.loop import Loop
from farm.core.platform import Facts
from farm.engines.fork_worker import Work
from farm.jobs.workers import LeaseOutcome, Workers, user_name
from farm.measure.tasks import TimingTask

T = TypeVar("T")


class NoDevicesLeft(FarmError):
    pass


class Pool:
    def __init__(
        self, workers: Workers, loop: Loop, devices: Mapping[str, Facts], options: RunOptions
    ) -> None:
        self.workers = workers
        self.options = options
        self.facts = next(iter(devices.values()))
        self.platform = self.facts.platform
        self.devices = dict(devices)
        """Without those that were lost for good."""
        self.lost: dict[str, str] = {}
        self.trials_by_device: Counter[str] = Counter()
        self.stopped = threading.Event()
        self._loop = loop.wait(_running_loop())
        self._started: set[Future[Any]] = set()
        self._idle: asyncio.Queue[str | None] = asyncio.Queue()
        for name in devices:
            self._idle.put_nowait(name)

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """From any thread. Once the pool is stopped, each future is cancelled."""
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        self._started.add(future)
        future.add_done_callback(self._started.discard)
        if self.stopped.is_set():
            future.cancel()
        return future

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        return self.start(work).result()

    def stop(self) -> None:
        self.stopped.set()
        for future in self._started.copy():
            future.cancel()

    def pause(self, seconds: float = 0.0) -> None:
        """Raises CancelledError once the pool is stopped."""
        if self.stopped.wait(seconds):
            raise CancelledError

    def require_devices(self) -> None:
        if not self.devices:
            raise NoDevicesLeft("; ".join(f"{name} was lost: {why}" for name, why in self.lost.items()))

    async def work(self, function: Callable[..., T], *arguments: Any, seconds: float | None = None) -> T:
        """Call a module's function in a Builder."""
        module, limit = function.__module__, seconds or self.options.build_timeout_seconds
        done: T = await self.workers.work(
            Work(f"{module}:{function.__name__}", arguments, limit, True, (module,))
        )
        return done

    async def turn(
        self, device: str, artifact: Artifact, task: TimingTask, seconds: float | None = None
    ) -> LeaseOutcome:
        options = replace(self.options, timeout_seconds=seconds or self.options.timeout_seconds)
        # Hashing a bundle anew for each of its trials would cost more than they do, and outputs are verified.
        return await self.workers.measure(device, artifact, task, f"{user_name()}, tuning", options, False)

    async def turn_anywhere(self, artifact: Artifact, task: TimingTask) -> LeaseOutcome:
        """On another device, should one be lost meanwhile."""
        for _ in range(len(self.devices)):
            with contextlib.suppress(Unreachable):
                async with self.free_device() as device:
                    return await self.turn(device, artifact, task)
        async with self.free_device() as device:
            return await self.turn(device, artifact, task)

    @contextlib.asynccontextmanager
    async def free_device(self) -> AsyncIterator[str]:
        name = await self._idle.get()
        if name is None:
            self._idle.put_nowait(None)
            self.require_devices()
        assert name
        reachable = True
        try:
            yield name
        except Unreachable:
            reachable = False
            raise
        finally:
            if reachable:
                self._idle.put_nowait(name)
            else:
                self.start(self._recover(name))

    async def _recover(self, name: str) -> None:
        try:
            if (await self.workers.ready(name, self.options.reconnect_seconds)).platform != self.platform:
                raise Unreachable("probe: it came back as another device")
            self._idle.put_nowait(name)
        except FarmError as error:
            self.lost = self.lost | {name: str(error)}
            self.devices = {other: facts for other, facts in self.devices.items() if other != name}
            if not self.devices:
                self._idle.put_nowait(None)


async def _running_loop() -> asyncio.AbstractEventLoop:
    return asyncio.get_running_loop()
