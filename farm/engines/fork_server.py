"""Hands work to a warm compiler process (fork_worker.py), and starts that process when it is needed."""

from __future__ import annotations

import asyncio
import contextlib
import os
import pickle
import socket
import struct
import subprocess
import sys
from collections.abc import Mapping
from typing import Any, TypeVar, cast

from farm.core.errors import BuildFailed, FarmError
from farm.engines.work import Work

START_SECONDS = 180.0
MOST_AT_ONCE = 8
T = TypeVar("T")
_LENGTH = struct.Struct("!i")


class CompilerLost(BuildFailed):
    """The warm process died, which is no fault of the work."""


class ForkServer:
    def __init__(self, environment: Mapping[str, str] = os.environ) -> None:
        self._environment = environment
        self._warm: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        # Light work has places of its own, so that it does not queue behind builds that wait for a timing.
        places = min(len(os.sched_getaffinity(0)), MOST_AT_ONCE)
        self._places = {heavy: asyncio.Semaphore(places) for heavy in (True, False)}

    def _control(self) -> socket.socket:
        if self._warm is None or self._warm[0].poll() is not None:
            self.close()
            ours, theirs = socket.socketpair()
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-c", "from farm.engines.fork_worker import main; main()"],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=None if os.environ.get("FARM_DEBUG") else subprocess.DEVNULL,
                    env={**self._environment, "ORT_DISABLE_TELEMETRY": "1"},
                    start_new_session=True,
                )
            self._warm = (process, ours)
        return self._warm[1]

    async def do(self, work: Work[T]) -> T:
        """Cancelling this kills the work."""
        async with self._places[work.heavy]:
            return cast(T, await self._do(work))

    async def _do(self, work: Work[Any]) -> object:
        ours, theirs = socket.socketpair()
        reader, writer = await asyncio.open_unix_connection(sock=ours)
        with contextlib.closing(writer):
            try:
                with theirs:
                    socket.send_fds(self._control(), [b"."], [theirs.fileno()])
                request = pickle.dumps(work)
                writer.write(_LENGTH.pack(len(request)) + request)
                await asyncio.wait_for(_message(reader), START_SECONDS)
                outcome = pickle.loads(await _message(reader))
            except TimeoutError:
                self.close()
                raise CompilerLost(f"the compiler did not start within {START_SECONDS:g} s") from None
            except (OSError, EOFError):
                raise CompilerLost("the compiler's process ended; does `import tvm` work?") from None
        if isinstance(outcome, FarmError):
            raise outcome
        return outcome

    def close(self) -> None:
        if self._warm:
            process, control = self._warm
            control.close()
            process.kill()
            process.wait()
            self._warm = None


async def _message(reader: asyncio.StreamReader) -> bytes:
    """As multiprocessing's Connection frames it."""
    (size,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
    return await reader.readexactly(size)
