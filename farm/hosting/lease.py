"""One lease, from its grant to its end."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from farm.core.errors import JobError, Unreachable
from farm.core.lab.channel import Channel, Delivery, Ending, Endpoint
from farm.leasing.gateway import Client

CONNECT_SECONDS = 4.0
"""How long a granted lease waits for its client."""
RUNNER_SECONDS = 45.0
"""The same once a job has claimed it: its Runner may still be importing TVM."""


@dataclass(frozen=True)
class _Preparation:
    prepare: Callable[[Endpoint], Awaitable[Delivery | None]]
    more: bool
    done: asyncio.Future[Delivery | None]


class Lease:
    def __init__(self, endpoint: Endpoint, ticket: str, user: str) -> None:
        self.ticket = ticket
        self.user = user
        self.since = time.monotonic()
        self.began_at = time.time()
        self.ends_at: float | None = None
        self.ended: asyncio.Future[Ending] = asyncio.Future()
        self._endpoint = endpoint
        self._arrivals: asyncio.Queue[Client | _Preparation] = asyncio.Queue()
        self._client: Client | None = None
        self._claim: _Preparation | None = None
        self._channel: Channel | None = None
        self._ending = Ending("cancelled", "the lease was cancelled")
        self._work = asyncio.create_task(self._serve())
        self._closing = asyncio.create_task(self._close())

    @property
    def connected(self) -> bool:
        return self._client is not None

    @property
    def has_machine(self) -> bool:
        return self._channel is not None

    def admit(self, client: Client) -> bool:
        """A ticket lets in one client."""
        if self._client or self._work.done():
            return False
        self._client = client
        self._arrivals.put_nowait(client)
        return True

    async def claim(
        self, prepare: Callable[[Endpoint], Awaitable[Delivery | None]], more: bool
    ) -> Delivery | None:
        """Run `prepare` once it is this machine's turn, so that sending files disturbs no timing."""
        if self._work.done():
            raise Unreachable("link", "the lease ended before it was used")
        self._claim = _Preparation(prepare, more, asyncio.Future())
        self._arrivals.put_nowait(self._claim)
        return await asyncio.shield(self._claim.done)

    def end(self, ending: Ending | None = None) -> None:
        self._ending = ending or self._ending
        self._work.cancel()

    async def _serve(self) -> Ending:
        try:
            arrival = await asyncio.wait_for(self._arrivals.get(), CONNECT_SECONDS)
            self._channel = await self._take(arrival)
            if isinstance(arrival, _Preparation):
                arrival.done.set_result(await arrival.prepare(self._endpoint))
                arrival = await asyncio.wait_for(self._arrivals.get(), RUNNER_SECONDS)
        except TimeoutError:
            return Ending("cancelled", "no client came")
        assert isinstance(arrival, Client)
        self.ends_at = time.time() + arrival.seconds
        return await arrival.relay(self._channel)

    async def _take(self, arrival: Client | _Preparation) -> Channel:
        if isinstance(arrival, _Preparation):
            return await self._endpoint.take(arrival.more)
        watch = asyncio.create_task(arrival.hung_up())
        watch.add_done_callback(lambda _: None if watch.cancelled() else self.end())
        try:
            return await self._endpoint.take()
        finally:
            watch.cancel()

    async def _close(self) -> None:
        await asyncio.wait([self._work])
        error = None if self._work.cancelled() else self._work.exception()
        if error:
            # A full disk fails the job that needed the room; a smaller one may still run.
            fault = error if isinstance(error, Unreachable) and error.step != "disk" else None
            ending = Ending.lost(fault) if fault else Ending("cancelled", str(error))
        else:
            ending = self._ending if self._work.cancelled() else self._work.result()
        if self._claim and not self._claim.done.done():
            self._claim.done.set_exception(
                error if isinstance(error, JobError) else ending.fault or Unreachable("farm", ending.detail)
            )
            self._claim.done.exception()  # Its caller may be gone.
        try:
            if self._channel:
                await self._channel.close()
        finally:
            self.ended.set_result(ending)
        if self._client:
            await self._client.dismiss(ending)
