"""The port that joins a TVM client to a device, for the one-time key of a granted lease."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from farm.core.lab.channel import LEASE_SECONDS, Channel, Ending
from farm.leasing import rpc, wire

CHUNK_BYTES = 256 * 1024
MAX_STRANGERS = 1024
"""Connections that have not shown a key yet."""
GRACE_SECONDS = 3.0
"""The agent keeps the deadline; the gateway steps in this much later, should the agent be frozen."""


@dataclass(frozen=True)
class Client:
    """A connection that has shown a valid key."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    seconds: float
    _early: bytearray = field(default_factory=bytearray)

    async def hung_up(self) -> None:
        """For while it waits for the machine's turn. What it sends meanwhile is kept for `relay`."""
        with contextlib.suppress(OSError):
            while data := await self.reader.read(CHUNK_BYTES):
                self._early.extend(data)
                if len(self._early) > CHUNK_BYTES:
                    await asyncio.Future()

    async def relay(self, channel: Channel) -> Ending:
        """Carry bytes until either side ends or time is up, then close the channel."""
        await channel.serve(self.seconds)
        pumps = [asyncio.create_task(self._to_device(channel)), asyncio.create_task(self._to_client(channel))]
        try:
            ended, _ = await asyncio.wait(
                pumps, timeout=self.seconds + GRACE_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            for pump in pumps:
                pump.cancel()
        ending = await channel.close()
        return ending if ended else Ending("deadline", output=ending.output)

    async def dismiss(self, ending: Ending) -> None:
        """Hang up, leaving a reason that a stock client raises from its present or next call."""
        with contextlib.suppress(*wire.BROKEN), contextlib.closing(self.writer):
            if ending.how == "deadline":
                # MetaSchedule and `request_and_run` know a time-out by this name.
                reason = f"RPCSessionTimeoutError: the lease's {self.seconds:g} s are over"
                self.writer.write(rpc.exception(reason))
            elif ending.detail:
                self.writer.write(rpc.exception(f"RuntimeError: {ending.detail}"))
            self.writer.write_eof()
            # Closing with data unread would send a reset, which can overtake the reason.
            async with asyncio.timeout(1):
                while await self.reader.read(CHUNK_BYTES):
                    pass
        self.writer.transport.abort()

    async def _to_device(self, channel: Channel) -> None:
        with contextlib.suppress(OSError):
            if self._early:
                await channel.write(bytes(self._early))
            while data := await self.reader.read(CHUNK_BYTES):
                await channel.write(data)

    async def _to_client(self, channel: Channel) -> None:
        with contextlib.suppress(OSError):
            while data := await channel.read():
                self.writer.write(data)
                await self.writer.drain()


class Gateway:
    def __init__(self, admit: Callable[[str, Client], str | None]) -> None:
        """`admit` takes a client over and names its device, or returns None for a wrong key."""
        self._admit = admit
        self._strangers = 0

    async def listen(self, host: str) -> asyncio.Server:
        host = await wire.one_address(host)
        return await asyncio.start_server(self._serve, host, 0, limit=CHUNK_BYTES, backlog=MAX_STRANGERS)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._strangers += 1
        try:
            if self._strangers <= MAX_STRANGERS:
                wire.keep_alive(writer)
                async with asyncio.timeout(wire.STALL_SECONDS):
                    ticket, seconds = _parse(await rpc.read_greeting(reader, writer))
                if device := self._admit(ticket, Client(reader, writer, seconds)):
                    writer.write(rpc.greeting(f"server:{device}"))
                    return
                writer.write(rpc.WRONG_KEY)
        except wire.BROKEN:
            pass
        finally:
            self._strangers -= 1
        writer.close()


def _parse(greeting: str) -> tuple[str, float]:
    ticket, _, option = greeting.removeprefix("client:").partition(" -timeout=")
    try:
        seconds = float(option)
    except ValueError:
        return ticket, LEASE_SECONDS
    return ticket, seconds if 0 < seconds < math.inf else LEASE_SECONDS
