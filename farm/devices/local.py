"""The transport to the machine that this process runs on."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import subprocess
import threading
from pathlib import Path

from farm.core.errors import Unreachable
from farm.devices.shell import CHUNK_BYTES, Pipes

# Ray gives its workers OMP_NUM_THREADS=1 and the like, which must not reach a timing.
_INHERITED = ("HOME", "LANG", "LD_LIBRARY_PATH", "LOGNAME", "PATH", "TMPDIR", "USER", "XDG_CACHE_HOME")


class LocalTransport:
    async def shell(self) -> Pipes:
        # Sockets rather than asyncio's pipes, which cannot be closed without killing the process.
        with contextlib.ExitStack() as their_ends, contextlib.ExitStack() as on_failure:
            pairs = [socket.socketpair(), socket.socketpair()]
            for ours, theirs in pairs:
                on_failure.enter_context(ours)
                their_ends.enter_context(theirs)
            (data, their_data), (errors, their_errors) = pairs
            process = subprocess.Popen(
                # One shell further down, for a dying Ray worker kills its own children outright.
                ["/bin/sh", "-c", "/bin/sh; exit"],
                stdin=their_data.fileno(),
                stdout=their_data.fileno(),
                stderr=their_errors.fileno(),
                env={name: os.environ[name] for name in _INHERITED if name in os.environ},
                cwd=Path.home() if Path.home().is_dir() else "/",
                # Out of reach of the terminal's Ctrl-C: an agent ends by a hang-up, and cleans up first.
                start_new_session=True,
            )
            # Not asyncio's subprocess, which complains of any child that outlives its loop.
            threading.Thread(target=process.wait, daemon=True).start()
            stdout, stdin = await asyncio.open_unix_connection(sock=data, limit=CHUNK_BYTES)
            stderr, unused = await asyncio.open_unix_connection(sock=errors)
            on_failure.pop_all()

        def close() -> None:
            stdin.transport.abort()
            unused.transport.abort()

        return Pipes(stdin, stdout, stderr, close)

    def expect_answers_every(self, seconds: float) -> None:
        return None

    async def lost(self) -> Unreachable:
        return await asyncio.Future[Unreachable]()

    async def close(self) -> None:
        return None
