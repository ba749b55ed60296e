"""What a job asks of the farm. `farm.cluster.actor_calls` answers with actors."""

from __future__ import annotations

import getpass
from dataclasses import dataclass
from typing import Any, Protocol

from farm.core.artifact import Artifact, BuildRequest
from farm.core.device import Device
from farm.core.errors import OutOfMemory
from farm.core.job import RunOptions
from farm.core.platform import Facts
from farm.engines.fork_worker import Work
from farm.measure.tasks import Measured, ProfilingTask, TimingTask


@dataclass(frozen=True)
class LeaseOutcome:
    """What one lease gave."""

    measured: Measured
    bytes_sent: int
    cooled_seconds: float
    started_at: float
    seconds: float


class Workers(Protocol):
    def device(self, name: str) -> Device: ...

    async def ready(self, name: str, patience_seconds: float = 0.0) -> Facts: ...

    async def work(self, work: Work) -> Any: ...

    async def build(self, request: BuildRequest, seconds: float) -> Artifact: ...

    async def measure(
        self,
        name: str,
        artifact: Artifact,
        task: TimingTask | ProfilingTask,
        user: str,
        options: RunOptions,
        rehash: bool = True,
    ) -> LeaseOutcome: ...


def refuse_oversized(artifact: Artifact, facts: Facts) -> None:
    def refuse(need: str, needed: int, has: str, limit: int | None) -> None:
        if limit is not None and needed > limit:
            raise OutOfMemory(f"{need} {needed / 2**20:,.0f} MiB, but {has} {limit / 2**20:,.0f} MiB")

    if gpu := facts.platform.gpu:
        refuse("its tensors need", artifact.memory_bytes, "the GPU has", gpu.memory_bytes)
        refuse("one tensor needs", artifact.largest_tensor_bytes, "the most is", gpu.max_allocation_bytes)
    else:
        refuse("its tensors need", artifact.memory_bytes, "the device has", facts.memory_bytes)


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return "someone"
