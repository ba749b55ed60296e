"""The Tracker actor: one for each site."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from farm.cluster.actor import Actor
from farm.core.errors import InputError
from farm.core.lab.status import WaitingRequest
from farm.leasing.client import Address
from farm.leasing.tracker import Tracker


@dataclass(frozen=True)
class TrackerConfig:
    address: Address
    secret: str
    token: str | None
    keys: Mapping[str, tuple[str, ...]]


@dataclass(frozen=True)
class TrackerReport:
    address: Address
    queue: tuple[WaitingRequest, ...]
    wait_counts: tuple[int, ...]
    wait_seconds: float


class TrackerActor(Actor[TrackerConfig]):
    _tracker: Tracker | None = None

    async def address(self) -> Address:
        await self._configured.wait()
        return self._address

    async def report(self) -> TrackerReport:
        await self._configured.wait()
        return self._report()

    async def _apply(self) -> None:
        if self._tracker is None:
            tracker = Tracker(self.config.secret, self.config.token)
            tracker.set_devices(self.config.keys)
            host, port = self.config.address
            try:
                self._server = await tracker.listen(host, port)
            except OSError as error:
                raise InputError(
                    f"the tracker cannot listen on {host}:{port}: {error.strerror}; see --tracker"
                ) from None
            self._address: Address = (host, self._server.sockets[0].getsockname()[1])
            self._tracker = tracker
        self._tracker.set_devices(self.config.keys)

    def _report(self) -> TrackerReport:
        assert self._tracker
        queue = self._tracker.queue
        return TrackerReport(self._address, queue.waiting(), tuple(queue.wait_counts), queue.wait_seconds)
