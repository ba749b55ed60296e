"""The controller's end of one agent (farm/toolchain/native/agent)."""

from __future__ import annotations

import asyncio
import contextlib
import re
import signal
from dataclasses import replace

from farm.core.errors import Unreachable
from farm.core.lab.channel import WAIT_SECONDS, Ending
from farm.devices.shell import ANSWER_SECONDS, Script, Transport

_ANSWER = re.compile(rb"farm-agent (\w+) (-?\d+)\n\Z")
_REPORT = re.compile(r"^farm-agent ended (\w+) (\d+)$", re.MULTILINE)
_LACKS_MEMORY = "farm-agent lacks memory\n"
_ABORTED_FOR_MEMORY = re.compile(r"std::bad_alloc|cannot allocate memory", re.IGNORECASE)
"""The C++ library and glibc can only say so in words before they end a process."""
_TAIL_LINES, _TAIL_CHARACTERS = 8, 4096


class Agent:
    niceness: int

    def __init__(self, script: Script) -> None:
        self._script = script
        self._ending: Ending | None = None

    @classmethod
    async def start(cls, transport: Transport, command: str) -> Agent:
        """Returns once its child has loaded TVM's runtime."""
        agent = cls(await Script.start(transport, f"{command}\nexit"))
        agent.niceness = await agent._expect("ready", ANSWER_SECONDS)
        return agent

    @classmethod
    async def reserve(cls, transport: Transport, command: str, owner: str) -> Agent:
        """Returns once only agents that lock as `reserved` can get the machine, which lasts until it ends."""
        agent = cls(await Script.start(transport, f"{command} {owner} {WAIT_SECONDS}\nexit"))
        await agent._expect("reserved", WAIT_SECONDS)
        return agent

    async def machine_is_taken(self) -> bool:
        await self._script.write(b"peek\n")
        return bool(await self._expect("taken", ANSWER_SECONDS))

    async def lock(self, owner: str, reserved: bool = False) -> None:
        """Wait for the machine's turn. A holder with the same `owner` is ours, abandoned, and is ended."""
        await self._script.write(f"lock {owner} {WAIT_SECONDS} {reserved:d}\n".encode())
        await self._expect("locked", WAIT_SECONDS)

    async def serve(self, seconds: float) -> None:
        await self._script.write(f"serve {seconds}\n".encode())

    async def read(self) -> bytes:
        return await self._script.read()

    async def write(self, data: bytes) -> None:
        await self._script.write(data)

    async def close(self) -> Ending:
        if self._ending is None:
            self._ending = parse_ending(await self._script.end())
        return self._ending

    def abandon(self) -> None:
        self._script.close()

    async def _expect(self, word: str, seconds: float) -> int:
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.abandon)
            try:
                async with asyncio.timeout(seconds):
                    while line := await self._script.read_until(b"\n"):
                        if (answer := _ANSWER.search(line)) and answer[1].decode() == word:
                            on_failure.pop_all()
                            return int(answer[2])
            except TimeoutError:
                raise Unreachable(
                    "runtime", f"the agent was not {word} within {seconds:g} s", timed_out=True
                ) from None
            said = _last_words(await self._script.end())
            raise Unreachable("runtime", f"the agent ended before it was {word}: {said or 'no message'}")


def parse_ending(stderr: str) -> Ending:
    ending = _reported(rest := stderr.replace(_LACKS_MEMORY, ""))
    aborted = ending.how == "crashed" and bool(_ABORTED_FOR_MEMORY.search(ending.detail))
    return replace(ending, output=_REPORT.sub("", rest).strip(), out_of_memory=aborted or rest != stderr)


def _reported(stderr: str) -> Ending:
    reports = _REPORT.findall(stderr)
    said = _last_words(stderr)
    output = f"; its last output: {said}" if said else ""
    if not reports:
        return Ending.lost(Unreachable("link", f"the agent or the link to it was lost{output}"))
    how, number = reports[-1][0], int(reports[-1][1])
    if how == "signal":
        name = signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
        return Ending("crashed", f"the process on the device was killed by {name}{output}")
    if how == "exit" and number:
        return Ending("crashed", f"the process on the device exited with status {number}{output}")
    if how == "quit":
        return Ending("crashed", f"the code on the device called exit(0) instead of returning{output}")
    if how == "terminated":
        return Ending.lost(Unreachable("link", "the agent was told to stop, as at a shutdown"))
    return Ending("deadline" if how == "deadline" else "finished")


def _last_words(stderr: str) -> str:
    lines = [line.strip() for line in _REPORT.sub("", stderr).splitlines() if line.strip()]
    return " | ".join(lines[-_TAIL_LINES:])[-_TAIL_CHARACTERS:]
