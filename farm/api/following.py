"""The client's side of a run: check its input, start it, follow it."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Sequence

from farm.api.connection import Connection
from farm.cluster.actor_calls import ActorCalls
from farm.cluster.coordinator_actor import CoordinatorActor
from farm.core.device import Device
from farm.core.errors import FarmError, InputError, JobError, WorkerLost
from farm.core.job import Plan, Progress
from farm.core.workload import Conv2d, Matmul, Network, Workload
from farm.engines.fork_worker import checking
from farm.jobs.workers import user_name

MAX_ATTEMPTS = 120


async def check_input(workers: ActorCalls, workloads: Sequence[Workload], devices: Sequence[Device]) -> None:
    """What only TVM, onnx or the device can tell, before any job runs."""

    async def check_workload(workload: Workload) -> None:
        if isinstance(workload.definition, Matmul | Conv2d | Network):  # A cached run needs no compiler.
            await asyncio.to_thread(_check_built_in, workload)
            return
        # A file that crashes its checker will crash its own build too, and nobody else's.
        with contextlib.suppress(JobError):
            await workers.work(checking(workload))

    async def check_device(device: Device) -> None:
        with contextlib.suppress(JobError):
            await workers.ready(device.name)

    checks = [check_workload(workload) for workload in workloads]
    checks += [check_device(d) for d in devices if d.target is not None or d.cores is not None]
    failures = [error for error in await asyncio.gather(*checks, return_exceptions=True) if error]
    for failure in failures:
        if not isinstance(failure, InputError):
            raise failure
    if failures:
        raise InputError("\n".join(map(str, failures)))


def _check_built_in(workload: Workload) -> None:
    from farm.compiler.check import check_workload  # It imports onnx, which the actors have no use for.

    check_workload(workload)


class Follower:
    def __init__(self, connection: Connection, run_id: str, plan: Plan, reopen: bool) -> None:
        self._connection = connection
        self._run_id = run_id
        self._plan = plan
        self._reopen = reopen
        self._started = False
        self._seen = 0

    async def next(self) -> Progress:
        """A restarted Coordinator has forgotten the run, and is asked again."""
        coordinator = self._connection.coordinator
        for _ in range(MAX_ATTEMPTS):
            self._connection.check()
            try:
                if not self._started:
                    user = f"{user_name()}, run {self._run_id}"
                    await coordinator.call(
                        CoordinatorActor.start, self._run_id, self._plan, user, self._reopen
                    )
                    self._started, self._reopen, self._seen = True, False, 0
                progress: Progress | None = await coordinator.call(
                    CoordinatorActor.progress, self._run_id, self._seen
                )
            except WorkerLost:
                await asyncio.sleep(0.5)
                continue
            if progress:
                self._seen += len(progress.new_results)
                return progress
            self._started = False
        raise FarmError(f"the Coordinator keeps failing; `farm resume {self._run_id}` continues the run")

    async def cancel(self) -> None:
        with contextlib.suppress(WorkerLost, TimeoutError):
            await asyncio.wait_for(
                self._connection.coordinator.call(CoordinatorActor.cancel, self._run_id), 3
            )
