"""Calls from a command to `farm serve`, over a Unix socket that only the service's user can open.

Importing Ray and joining it would double the time of a short command. A message is a call's number and a
pickle. An empty one cancels that call; with the number 0, it is the server's sign of life.
"""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import itertools
import os
import pickle
import socket
import struct
from collections.abc import Awaitable, Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from farm.core.errors import FarmError, FarmStopped

BEAT_SECONDS = 1.0
SILENT_BEATS = 25
"""Beats rather than seconds: when the client itself is suspended, so is the count."""

P = ParamSpec("P")
T = TypeVar("T")
_HEADER = struct.Struct("!QQ")


class Caller:
    """A method is named by its class and its own name, as in `caller.call(Workers.reach, name)`."""

    @classmethod
    async def open(cls, path: Path) -> Caller:
        with _short(path) as name:
            return cls(*await asyncio.open_unix_connection(name))

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._loop, self._writer = asyncio.get_running_loop(), writer
        self._numbers = itertools.count(1)
        self._answers: dict[int, asyncio.Future[bytes]] = {}
        self._silent_beats = 0
        self._gone: str | None = None
        self._tasks = [asyncio.create_task(self._listen(reader)), asyncio.create_task(self._count_beats())]

    def check(self) -> None:
        if self._gone:
            raise FarmStopped(
                f"the `farm serve` that this had joined {self._gone}; `farm resume` continues a run"
            )

    async def call(
        self, method: Callable[Concatenate[Any, P], Awaitable[T]], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Cancelling this cancels it there."""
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
        value: T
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


async def answer_calls(path: Path, objects: Mapping[type, object]) -> asyncio.Server:
    """`objects` are by the class whose methods callers name. A caller's hang-up cancels all its calls."""
    by_name = {kind.__name__: each for kind, each in objects.items()}

    async def outcome(request: bytes) -> bytes:
        try:
            name, args, kwargs = pickle.loads(request)
            kind, _, method = name.partition(".")
            value = getattr(by_name[kind], method)(*args, **kwargs)
            return pickle.dumps((await value if inspect.isawaitable(value) else value, None))
        except Exception as error:
            try:
                return pickle.dumps((None, error))
            except (pickle.PicklingError, TypeError, AttributeError):
                return pickle.dumps((None, FarmError(f"farm serve failed: {error!r}")))

    async def attend(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async def answer(number: int, request: bytes) -> None:
            _write(writer, number, await outcome(request))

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
                    calls[number].add_done_callback(lambda _, number=number: calls.pop(number))  # type: ignore[misc]
                elif number in calls:
                    calls[number].cancel()
        finally:
            writer.close()
            for call in calls.values():
                call.cancel()

    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    os.fchmod(listener.fileno(), 0o600)  # The file is made with this mode.
    with _short(path) as name:
        listener.bind(name)
    return await asyncio.start_unix_server(attend, sock=listener)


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
