"""Short scripts on a device, in a shell that is kept: a new SSH session costs far more than a poll."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import shlex
from collections.abc import Iterable

from farm.core.errors import Unreachable
from farm.devices.shell import ANSWER_SECONDS, Script, Transport

_TOOLS = 'PATH="$PATH:/usr/bin:/bin"; LC_ALL=C; export LC_ALL; login_umask=$(umask); umask 077'


class ScriptFailed(Exception):
    """The text is the script's own complaint."""


class Console:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._idle: Script | None = None
        self._mark = secrets.token_hex(8)

    async def run(self, text: str, seconds: float = ANSWER_SECONDS) -> bytes:
        """The output of a script that succeeds."""
        shell, self._idle = self._idle, None
        command = f"{self._marked(text, '</dev/null')}\n".encode(errors="surrogateescape")
        if shell and await shell.write(command):
            with contextlib.suppress(EOFError):  # It was killed while it waited.
                return await self._answer(shell, seconds, keep=True)
        elif shell:
            shell.close()
        shell = await Script.start(self._transport, _TOOLS)
        await shell.write(command)
        try:
            return await self._answer(shell, seconds, keep=True)
        except EOFError:
            raise Unreachable("link", "the link to the device was lost") from None

    async def feed(self, text: str, blocks: Iterable[bytes], seconds: float) -> None:
        """Run a script that reads these from its stdin, in a shell of its own."""
        # What a failed script leaves unread is drained, for a broken pipe could swallow its complaint.
        whole = f"{_TOOLS}\n{self._marked(text, '')}\nexec cat >/dev/null"
        script = await Script.start(self._transport, whole)
        with contextlib.closing(script):
            try:
                for block in blocks:
                    if not await asyncio.wait_for(script.write(block), 2 * ANSWER_SECONDS):
                        break
                script.end_input()
                await self._answer(script, seconds, keep=False)
            except TimeoutError:
                raise Unreachable("link", "an upload has stalled", timed_out=True) from None
            except EOFError:
                raise Unreachable("link", "the link to the device was lost") from None

    async def login_umask(self) -> int:
        """Return the mask for the user's own files. The farm's scripts run under a stricter one."""
        return int(await self.run("echo $login_umask"), 8)

    def close(self) -> None:
        if self._idle:
            self._idle.close()
            self._idle = None

    def _marked(self, text: str, redirection: str) -> str:
        """Prints its output, the mark, its status and its stderr, and the mark again."""
        run = f"{{ said=$(eval {shlex.quote(text)} 2>&1 >&3 3>&-); }} 3>&1 {redirection}"
        return f"""{run}; printf '{self._mark}%s %s{self._mark}' "$?" "$said\""""

    async def _answer(self, shell: Script, seconds: float, keep: bool) -> bytes:
        mark = self._mark.encode()
        with contextlib.ExitStack() as unless_kept:
            unless_kept.callback(shell.close)
            try:
                async with asyncio.timeout(seconds):
                    output, report = await shell.read_until(mark), await shell.read_until(mark)
            except TimeoutError:
                raise ScriptFailed(f"no answer within {seconds:g} s") from None
            if not report.endswith(mark):
                raise EOFError
            if keep and self._idle is None:
                self._idle = shell
                unless_kept.pop_all()
        status, _, said = report.removesuffix(mark).decode(errors="replace").partition(" ")
        if status != "0":
            raise ScriptFailed(" ".join(said.split())[-1000:] or f"it failed with status {status}")
        return output.removesuffix(mark)
