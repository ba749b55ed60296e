"""A process's hold on a farm: one of its own (own_farm.py), or a `farm serve` (joined_farm.py)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from farm.core.device import Device
from farm.core.job import Plan, Progress
from farm.core.status import FarmStatus
from farm.jobs.workers import Workers
from farm.leasing.client import Address
from farm.leasing.queue import Grant


class Connection(Protocol):
    """A call raises `WorkerLost` if the actor that answers it has died."""

    @property
    def workers(self) -> Workers: ...

    def check(self) -> None:
        """Raise if the farm is gone for good."""

    async def include(self, devices: Sequence[Device]) -> None:
        """Make sure that the farm looks after these."""

    async def status(self) -> FarmStatus: ...

    async def start_run(self, run_id: str, plan: Plan, user: str, reopen: bool) -> None: ...

    async def progress(self, run_id: str, seen: int) -> Progress | None:
        """With the results after the first `seen`. None for a run that the Coordinator does not know."""

    async def cancel_run(self, run_id: str) -> None: ...

    async def tracker(self, site: str) -> tuple[Address, str | None]:
        """Where it listens, and its token."""

    async def lease_if_drained(self, name: str, user: str) -> Grant | None:
        """No tracker offers a drained device."""

    async def end_lease(self, name: str, user: str) -> str | None:
        """Whose it was."""
