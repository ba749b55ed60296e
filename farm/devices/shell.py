"""Running a POSIX script on a device, whatever carries it there.

The command that a login shell sees is only `sh`, and the script follows on stdin. So it does not
matter how csh or fish quote, and no value is ever parsed twice.
"""

from __future__ import annotations

import asyncio
import contextlib
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from farm.core.errors import Unreachable

CHUNK_BYTES = 256 * 1024
TAIL_BYTES = 1024 * 1024
MAX_OUTPUT_BYTES = 16 * 1024 * 1024
ANSWER_SECONDS = 30.0

_BEGIN = b"farm-script-begins\n"
# A `read` in the login's start-up files takes a line, and after an `exec zsh` there, that shell is reading.
_PREAMBLE = "\n" * 8 + '[ -z "$ZSH_VERSION" ] || exec sh\n'
_START_UP_ADVICE = (
    "If the login's start-up files (such as ~/.bashrc) read input or start another shell, "
    "make them do so only when interactive"
)


class Reader(Protocol):
    async def read(self, n: int = -1) -> bytes: ...


class Writer(Protocol):
    def write(self, data: bytes) -> None: ...
    def write_eof(self) -> None: ...
    async def drain(self) -> None: ...


@dataclass(frozen=True)
class Pipes:
    stdin: Writer
    stdout: Reader
    stderr: Reader
    close: Callable[[], None]
    errors: tuple[type[Exception], ...] = (OSError,)
    """What the streams raise when the link breaks."""


class Transport(Protocol):
    async def shell(self) -> Pipes:
        """Start `sh`."""

    def expect_answers_every(self, seconds: float) -> None:
        """How often to make sure of a quiet link. With 0, as often as during a lease."""

    async def lost(self) -> Unreachable:
        """Wait until the link breaks, and say how."""

    async def close(self) -> None: ...


class Script:
    """A running script. A broken link reads as the end of its output."""

    def __init__(self, pipes: Pipes, text: str) -> None:
        self._pipes = pipes
        self._unread = b""
        self._tail = b""
        self.on_stderr: Callable[[bytes], object] | None = None
        # Unread stderr would stall stdout.
        self._draining = asyncio.create_task(self._drain())
        # The braces make sh read the whole script before it runs any, so what we send after the
        # marker reaches the script's commands instead of sh's read-ahead.
        with contextlib.suppress(*pipes.errors):
            pipes.stdin.write(
                f"{_PREAMBLE}{{ echo {_BEGIN.decode()}{text}\n}}\n".encode(errors="surrogateescape")
            )

    @classmethod
    async def start(cls, transport: Transport, text: str) -> Script:
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                script = cls(await transport.shell(), text)
                with contextlib.ExitStack() as on_failure:
                    on_failure.callback(script.close)
                    # Whatever comes first was printed by the login's start-up files.
                    if not (await script.read_until(_BEGIN)).endswith(_BEGIN):
                        said = (await script.end())[-1000:] or "link lost"
                        raise Unreachable("login", f"cannot run sh: {said}. {_START_UP_ADVICE}")
                    on_failure.pop_all()
                return script
        except TimeoutError:
            raise Unreachable(
                "login", f"sh did not start within {ANSWER_SECONDS:g} s. {_START_UP_ADVICE}"
            ) from None

    async def read(self) -> bytes:
        data, self._unread = self._unread, b""
        return data or await self._receive(self._pipes.stdout)

    async def read_until(self, mark: bytes) -> bytes:
        """Up to and with the mark, or all that came before the end."""
        searched = 0
        while self._unread.find(mark, searched) < 0 and len(self._unread) < MAX_OUTPUT_BYTES:
            searched = max(0, len(self._unread) - len(mark))
            if not (data := await self._receive(self._pipes.stdout)):
                break
            self._unread += data
        before, end, self._unread = self._unread.partition(mark)
        return before + end

    async def write(self, data: bytes) -> bool:
        """False once nobody reads any more."""
        try:
            self._pipes.stdin.write(data)
            await self._pipes.stdin.drain()
        except self._pipes.errors:
            return False
        return True

    def end_input(self) -> None:
        with contextlib.suppress(*self._pipes.errors):
            self._pipes.stdin.write_eof()

    async def end(self, seconds: float = 5.0) -> str:
        """Hang up, give it a moment to finish, and return the tail of its stderr."""
        self.end_input()
        # SSH delivers in order, so the last of stderr may be stuck behind output that nobody wants.
        discarding = asyncio.create_task(self._discard())
        try:
            await asyncio.wait([self._draining], timeout=seconds)
        finally:
            discarding.cancel()
            self.close()
        return self._tail.decode(errors="replace").strip()

    def close(self) -> None:
        self._draining.cancel()
        self._pipes.close()

    async def _receive(self, stream: Reader) -> bytes:
        try:
            return await stream.read(CHUNK_BYTES)
        except self._pipes.errors:
            return b""

    async def _discard(self) -> None:
        while await self._receive(self._pipes.stdout):
            pass

    async def _drain(self) -> None:
        while data := await self._receive(self._pipes.stderr):
            self._tail = (self._tail + data)[-TAIL_BYTES:]
            if self.on_stderr:
                self.on_stderr(data)


def quote_path(path: str) -> str:
    """As text, but for a leading `~`."""
    if path == "~" or path.startswith("~/"):
        return '"$HOME"' + shlex.quote(path[1:])
    return shlex.quote(path if path.startswith("/") else f"./{path}")
