"""The Runner actor: TVM's RPC client, on a thread for each lease.

It is a process of its own because a TVM client deadlocks in the process that relays its bytes:
freeing a remote object blocks while holding the GIL.
"""

from __future__ import annotations

import asyncio
import importlib
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from farm.cluster.actor import Actor
from farm.cluster.host_actor import HostActor
from farm.cluster.remote import Remote
from farm.core.errors import WorkerLost
from farm.core.lab.telemetry import Telemetry
from farm.core.runs.artifact import Artifact
from farm.core.system.loop import Loop
from farm.measure.tasks import Measured, Place, Task

DEVICES_PER_RUNNER = 30
"""TVM allows a process 32 RPC sessions."""


class RunnerActor(Actor[None]):
    def __init__(self, environment: Mapping[str, str]) -> None:
        super().__init__(environment)
        os.environ["TVM_USE_RUNTIME_LIB"] = "1"  # Half the memory, and no compiler is needed here.
        self._threads = ThreadPoolExecutor(DEVICES_PER_RUNNER)
        self._polls = Loop("farm-polls")
        self._loaded = self._threads.submit(importlib.import_module, "farm.measure.perform")

    async def perform(
        self,
        place: Place,
        artifact: Artifact,
        task: Task,
        host: Remote[HostActor],
        device: str,
    ) -> Measured:
        def poll(opening: bool) -> Telemetry | None:
            try:
                return self._polls.wait(host.call(HostActor.poll, device, opening))
            except WorkerLost:
                return None

        def work() -> Measured:
            from farm.measure.perform import perform

            return perform(place, artifact, task, poll)

        await asyncio.wrap_future(self._loaded)
        return await asyncio.wrap_future(self._threads.submit(work))
