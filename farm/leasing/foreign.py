"""Devices behind an RPC server or a tracker that someone else started."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from farm.core.errors import Unreachable
from farm.core.lab.channel import Ending
from farm.core.lab.device import RpcServer, TrackerKey
from farm.core.runs.bundle import Bundle
from farm.leasing import client, rpc, wire
from farm.leasing.gateway import CHUNK_BYTES
from farm.leasing.queue import Grant

ANSWER_SECONDS = 10.0
BUSY_SECONDS = 3600.0
"""A server that has a client is as silent as one that hangs. After this long it is taken to hang."""


class ForeignChannel:
    def __init__(self, grant: Grant, turn: asyncio.Lock | None = None) -> None:
        self._grant = grant
        self._turn = turn
        self._writer: asyncio.StreamWriter | None = None
        self._ending = Ending("finished")
        self._deadline = math.inf

    async def serve(self, seconds: float, patience: float | None = None) -> None:
        grant = self._grant
        with _reaching("the RPC server", grant.host, grant.port):
            async with asyncio.timeout(ANSWER_SECONDS):
                self._reader, self._writer = await asyncio.open_connection(grant.host, grant.port)
                wire.keep_alive(self._writer)
                self._writer.write(rpc.greeting(f"client:{grant.ticket} -timeout={seconds}"))
            try:
                await asyncio.wait_for(
                    rpc.read_greeting(self._reader, self._writer), patience or ANSWER_SECONDS
                )
            except TimeoutError:
                raise Unreachable(
                    "busy",
                    f"the RPC server at {grant.host}:{grant.port} takes the connection but does not "
                    "answer. Another client has it, or a crash has left it hung and it needs a restart",
                ) from None
        self._deadline = asyncio.get_running_loop().time() + seconds

    async def read(self) -> bytes:
        try:
            data = await self._reader.read(CHUNK_BYTES)
        except ConnectionResetError:
            data = b""
        except OSError as error:
            self._ending = Ending.lost(Unreachable("link", f"{error.strerror or error}"))
            return b""
        if not data:
            self._ending = Ending("crashed", "the RPC server ended the session; its own log says why")
        return data

    async def write(self, data: bytes) -> None:
        assert self._writer
        # A broken connection shows in read().
        with contextlib.suppress(OSError):
            self._writer.write(data)
            await self._writer.drain()

    async def close(self) -> Ending:
        if self._turn:
            self._turn.release()
            self._turn = None
        if self._writer:
            self._writer.close()
            self._writer = None
            # The server counts from its accept, a moment before we do.
            if asyncio.get_running_loop().time() > self._deadline - 0.1:
                self._ending = Ending("deadline")
        return self._ending


class ForeignDevice:
    """Has no probe, no telemetry and no lasting connection."""

    def __init__(self, address: RpcServer | TrackerKey) -> None:
        self._address = address
        # A stock server serves one client at a time, so a health check must not queue behind a lease.
        self._turn = asyncio.Lock()

    async def connect(self) -> None:
        return None

    async def lost(self) -> Unreachable:
        return await asyncio.Future[Unreachable]()

    def rest(self, seconds: float) -> None:
        return None

    async def take(self, more: bool = False) -> ForeignChannel:
        if isinstance(self._address, RpcServer):
            await self._until_free()
        return await self._channel()

    async def _until_free(self) -> None:
        """Before the lease's own session, whose deadline would count the wait."""
        channel = await self._channel()
        try:
            await channel.serve(ANSWER_SECONDS, patience=BUSY_SECONDS)
            with contextlib.suppress(*wire.BROKEN, TimeoutError):
                await asyncio.wait_for(rpc.check(channel), ANSWER_SECONDS)
        finally:
            await channel.close()

    async def _channel(self) -> ForeignChannel:
        address = self._address
        grant = Grant(address.host, address.port, address.key)
        if isinstance(address, TrackerKey):
            with _reaching("the tracker", address.host, address.port):
                grant = await client.request((address.host, address.port), address.key, "farm", 1)
        await self._turn.acquire()
        return ForeignChannel(grant, self._turn)

    def release(self) -> None:
        return None

    async def spare(self) -> ForeignChannel | None:
        address = self._address
        if isinstance(address, RpcServer):
            return None if self._turn.locked() else await self._channel()
        # Taking a lease every few seconds would get in the way of that tracker's other users.
        with _reaching("the tracker", address.host, address.port):
            keys = await client.registered_keys((address.host, address.port))
        if address.key not in keys and address.key.partition("/")[2] not in keys:
            known = ", ".join(sorted(keys)) or "none"
            raise Unreachable("connect", f"no server on that tracker has the key; its keys are: {known}")
        return None

    async def poll(self, opening: bool = False) -> None:
        return None

    async def send(
        self, bundle: Bundle, folder: Path, rehash: bool, beside: Sequence[str] = (), engine: str = ""
    ) -> None:
        return None

    async def close(self) -> None:
        return None


@contextlib.contextmanager
def _reaching(what: str, host: str, port: int) -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise Unreachable("connect", f"{what} at {host}:{port} does not answer") from None
    except (*wire.BROKEN, client.Refused) as error:
        raise Unreachable("connect", f"{what} at {host}:{port}: {error}") from None
