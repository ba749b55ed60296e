"""The few pieces of TVM's RPC protocol that the farm speaks itself. All is little-endian."""

from __future__ import annotations

import asyncio
import struct

from farm.core.lab.channel import Channel
from farm.leasing.wire import INT32, ProtocolError, acknowledge

MAGIC = 0xFF271
WRONG_KEY = INT32.pack(0xFF273)
MAX_KEY_BYTES = 1024

_SHUTDOWN, _INIT_SERVER, _RETURN, _EXCEPTION, _GET_GLOBAL_FUNCTION = 1, 2, 4, 5, 9
_PROTOCOL_VERSION = b"0.8.0"
_STRING = 8
_HEADER = struct.Struct("<Qi")


def greeting(key: str) -> bytes:
    text = key.encode()
    return INT32.pack(MAGIC) + INT32.pack(len(text)) + text


async def read_greeting(reader: asyncio.StreamReader, peer: asyncio.StreamWriter) -> str:
    start = await reader.readexactly(INT32.size)
    if start != INT32.pack(MAGIC):
        raise ProtocolError("it refused the key" if start == WRONG_KEY else "it does not speak TVM RPC")
    acknowledge(peer)
    (size,) = INT32.unpack(await reader.readexactly(INT32.size))
    if not 0 <= size <= MAX_KEY_BYTES:
        raise ProtocolError(f"a key of {size} bytes")
    acknowledge(peer)
    return (await reader.readexactly(size)).decode(errors="replace")


def exception(message: str) -> bytes:
    """A packet that makes a stock client raise with this text."""
    return _packet(_EXCEPTION, _string_argument(message))


async def begin(channel: Channel) -> None:
    """Returns once the server answers. Behind the farm's gateway, the lease then has its machine."""
    version = struct.pack("<Q", len(_PROTOCOL_VERSION)) + _PROTOCOL_VERSION
    await _call(channel, _INIT_SERVER, version + INT32.pack(0))


async def check(channel: Channel) -> None:
    """Look a function up in the server, which proves that its runtime is loaded and answers."""
    await begin(channel)
    await _call(channel, _GET_GLOBAL_FUNCTION, _string_argument("tvm.rpc.server.load_module"))
    await channel.write(_packet(_SHUTDOWN, b""))


async def _call(channel: Channel, code: int, body: bytes) -> None:
    await channel.write(_packet(code, body))
    reply = b""
    while len(reply) < _HEADER.size or len(reply) - _HEADER.size < _HEADER.unpack_from(reply)[0] - INT32.size:
        if not (data := await channel.read()):
            raise ProtocolError("it ended the session")
        reply += data
        if len(reply) >= _HEADER.size and _HEADER.unpack_from(reply)[1] != _RETURN:
            raise ProtocolError("it answered with an error; is it of TVM 0.27?")


def _packet(code: int, body: bytes) -> bytes:
    return _HEADER.pack(INT32.size + len(body), code) + body


def _string_argument(text: str) -> bytes:
    data = text.encode(errors="replace")
    return struct.pack("<iiQ", 1, _STRING, len(data)) + data
