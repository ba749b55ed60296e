"""What a job asks of the farm. `farm.cluster.actor_calls` answers with actors, and tests with a fake."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol, TypeVar

from farm.core.lab.claim import Claim
from farm.core.lab.device import Device
from farm.core.lab.platform import Facts
from farm.core.runs.artifact import Artifact, BuildRequest
from farm.engines.work import Work
from farm.measure.tasks import Measured, Task

T = TypeVar("T")


@dataclass(frozen=True)
class LeaseOutcome:
    measured: Measured
    bytes_sent: int
    cooled_seconds: float
    started_at: float
    seconds: float
    back_to_back: bool
    """Whether nothing came between the holder's last lease and this one."""


class Workers(Protocol):
    """Any of its waits raises `FarmStopped` once the farm is gone."""

    def device(self, name: str) -> Device: ...

    def using(self, name: str) -> AbstractContextManager[None]:
        """Meanwhile an edit of the inventory does not change or remove this device."""

    async def reach(self, name: str, despite_drain: bool = False) -> Facts:
        """If the device is down, after one fresh attempt to connect."""

    async def work(self, work: Work[T]) -> T:
        """In a process forked from the warm compiler."""

    async def build(self, request: BuildRequest, seconds: float) -> Artifact: ...

    async def measure(self, claim: Claim, task: Task) -> LeaseOutcome: ...

    async def hindrance(self, name: str | None, user: str) -> str | None:
        """What keeps this user from the device. Without a `name`, what holds compiling up."""

    def release(self, name: str, holder: str) -> None:
        """End the reservation that the holder's claims have made."""
