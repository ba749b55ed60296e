"""Asking a tracker, ours or a stock one."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from farm.core.lab.channel import WAIT_SECONDS
from farm.leasing import wire
from farm.leasing.queue import Grant
from farm.leasing.wire import Code, ProtocolError

Address = tuple[str, int]


class Refused(Exception):
    """The tracker's answer was no; the text is its reason."""


async def connect(address: Address) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    async with asyncio.timeout(wire.STALL_SECONDS):
        reader, writer = await asyncio.open_connection(*address)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(writer.close)
            wire.keep_alive(writer)
            writer.write(wire.TRACKER_MAGIC)
            if await reader.readexactly(len(wire.TRACKER_MAGIC)) != wire.TRACKER_MAGIC:
                raise ProtocolError("it is not a TVM tracker")
            on_failure.pop_all()
    return reader, writer


async def request(
    address: Address, key: str, user: str, priority: int, queued: Callable[[], None] | None = None
) -> Grant:
    """`queued` is called once the request stands in the queue, unless it is answered at once."""
    match await _ask(address, [Code.REQUEST, key, user, priority], WAIT_SECONDS, queued):
        case [str(host), int(port), str(ticket)]:
            return Grant(host, port, ticket)
    raise ProtocolError("its answer names no server")


async def registered_keys(address: Address) -> set[str]:
    match await _ask(address, [Code.SUMMARY], wire.STALL_SECONDS):
        case {"server_info": list(servers)}:
            return {str(s.get("key")).removeprefix("server:") for s in servers if isinstance(s, dict)}
    raise ProtocolError("its summary lists no servers")


async def _ask(
    address: Address, message: list[object], seconds: float, heard: Callable[[], None] | None = None
) -> Any:
    reader, writer = await connect(address)
    with contextlib.closing(writer):
        # A tracker handles messages in order, so a ping's answer shows that it has heard the one before.
        writer.write(wire.encode(message) + (wire.encode([Code.PING]) if heard else b""))
        async with asyncio.timeout(seconds):
            reply = await wire.receive(reader, wire.MAX_REPLY_BYTES)
            if heard and reply == Code.SUCCESS:
                heard()
                reply = await wire.receive(reader, wire.MAX_REPLY_BYTES)
    match reply:
        case [Code.SUCCESS, answer]:
            return answer
        case [Code.FAIL, str(reason)]:
            raise Refused(reason)
    raise ProtocolError("its answer is not of TVM's tracker protocol")
