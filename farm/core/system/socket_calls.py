"""Calls to the process that runs a farm, over a Unix socket that only its user can open.

A message is a call's number and a pickle. An empty one cancels that call; with the number 0, it is the
server's sign of life.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import itertools
import os
import pickle
import socket
import struct
from collections.abc import Awaitable, Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from farm.core.errors import FarmError, FarmStopped

BEAT_SECONDS = 1.0
SILENT_BEATS = 25
"""Beats rather than seconds: when the client itself is suspended, so is the count."""

P = ParamSpec("P")
T = TypeVar("T")
Find = Callable[[str], Awaitable[object]]
"""Gives the object that answers the calls of the class of this name."""
_HEADER = struct.Struct("!QQ")


class Caller:
    """A method is named by its class and its own name, as in `caller.proxy(Workers).reach(name)`."""

    @classmethod
    async def open(cls, path: Path) -> Caller:
        with _short(path) as name:
            return cls(*await asyncio.open_unix_connection(name), "the `farm serve` that this had joined")

    @classmethod
    async def over(cls, connected: socket.socket, title: str) -> Caller:
        return cls(*await asyncio.open_unix_connection(sock=connected), title)

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, title: str) -> None:
        self._loop, self._writer, self._title = asyncio.get_running_loop(), writer, title
        self._numbers = itertools.count(1)
        self._answers: dict[int, asyncio.Future[bytes]] = {}
        self._silent_beats = 0
        self._gone: str | None = None
        self._tasks = [asyncio.create_task(self._listen(reader)), asyncio.create_task(self._count_beats())]

    def check(self) -> None:
        if self._gone:
            raise FarmStopped(f"{self._title} {self._gone}; `farm resume` continues a run")

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._end("has been left")

    def proxy(self, kind: type[T]) -> T:
        """Return a stand-in whose coroutines run there. Cancelling one cancels it there."""
        return cast(T, _Proxy(lambda method: functools.partial(self._call, getattr(kind, method))))

    async def _call(self, method: Callable[..., object], *args: object, **kwargs: object) -> object:
        self.check()
        number = self.begin(method, *args, **kwargs)
        answer = self._answers[number] = self._loop.create_future()
        try:
            pickled = await answer
        except asyncio.CancelledError:
            self.cancel(number)
            raise
        finally:
            del self._answers[number]
        if not pickled:
            self.check()
        value, error = pickle.loads(pickled)
        if error:
            raise error
        return value

    def begin(self, method: Callable[Concatenate[Any, P], object], *args: P.args, **kwargs: P.kwargs) -> int:
        """From any thread, without waiting for the answer. Calls begin there in the order of these."""
        number = next(self._numbers)
        self._post(number, pickle.dumps((method.__qualname__, args, kwargs)))
        return number

    def cancel(self, number: int) -> None:
        self._post(number, b"")

    def _post(self, number: int, pickled: bytes) -> None:
        if not self._gone:
            self._loop.call_soon_threadsafe(_write, self._writer, number, pickled)

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        try:
            while message := await _read(reader):
                self._silent_beats = 0
                if (answer := self._answers.get(message[0])) and not answer.done():
                    answer.set_result(message[1])
        finally:
            self._end("has stopped")

    async def _count_beats(self) -> None:
        while self._silent_beats < SILENT_BEATS:
            await asyncio.sleep(BEAT_SECONDS)
            self._silent_beats += 1
        self._end(f"has not answered for {SILENT_BEATS * BEAT_SECONDS:g} s")

    def _end(self, how: str) -> None:
        self._gone = self._gone or how
        self._writer.transport.abort()
        for answer in self._answers.values():
            if not answer.done():
                answer.set_result(b"")


class _Proxy:
    def __init__(self, method: Callable[[str], object]) -> None:
        self._method = method

    def __getattr__(self, name: str) -> object:
        return self._method(name)


async def attend(find: Find, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Answer one caller until it hangs up, which cancels all its calls."""

    async def answer(number: int, request: bytes) -> None:
        _write(writer, number, await _outcome(find, request))

    async def beat() -> None:
        while True:
            await asyncio.sleep(BEAT_SECONDS)
            _write(writer, 0, b"")

    calls = {0: asyncio.create_task(beat())}
    try:
        while message := await _read(reader):
            number, request = message
            if request:
                calls[number] = asyncio.create_task(answer(number, request))
                calls[number].add_done_callback(functools.partial(calls.pop, number))
            elif number in calls:
                calls[number].cancel()
    finally:
        writer.close()
        for call in calls.values():
            call.cancel()


async def _outcome(find: Find, request: bytes) -> bytes:
    try:
        name, args, kwargs = pickle.loads(request)
        kind, _, method = name.partition(".")
        value = getattr(await find(kind), method)(*args, **kwargs)
        return pickle.dumps((await value if inspect.isawaitable(value) else value, None))
    except Exception as error:
        try:
            return pickle.dumps((None, error))
        except (pickle.PicklingError, TypeError, AttributeError):
            return pickle.dumps((None, FarmError(f"the farm failed: {error!r}")))


async def answer_calls(path: Path, objects: Mapping[str, object]) -> asyncio.Server:
    """Listen at `path`. The `objects` are by the name of the class whose methods callers name."""

    async def find(kind: str) -> object:
        return objects[kind]

    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    os.fchmod(listener.fileno(), 0o600)  # The file is made with this mode.
    with _short(path) as name:
        listener.bind(name)
    return await asyncio.start_unix_server(functools.partial(attend, find), sock=listener)


@contextlib.contextmanager
def _short(path: Path) -> Iterator[str]:
    """A socket's name has room for 107 bytes, and FARM_HOME can be longer."""
    folder = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def _write(writer: asyncio.StreamWriter, number: int, pickled: bytes) -> None:
    if not writer.is_closing():
        writer.write(_HEADER.pack(number, len(pickled)) + pickled)


async def _read(reader: asyncio.StreamReader) -> tuple[int, bytes] | None:
    try:
        number, size = _HEADER.unpack(await reader.readexactly(_HEADER.size))
        return number, await reader.readexactly(size)
    except (EOFError, OSError):
        return None
