"""A device that runs the farm's own agent."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from farm.core.errors import InputError, Unreachable
from farm.core.lab.channel import Delivery
from farm.core.lab.device import Device, Ssh
from farm.core.lab.platform import Facts
from farm.core.lab.telemetry import Telemetry
from farm.core.runs.bundle import Bundle
from farm.devices import files, snapshot, telemetry
from farm.devices.agent import Agent
from farm.devices.console import Console, ScriptFailed
from farm.devices.install import file_name, install, sensing
from farm.devices.local import LocalTransport
from farm.devices.shell import Transport
from farm.devices.slots import Slots

DEFAULT_CACHE_MB = 2048
ENGINE_CACHE_BYTES = 256 * 1024 * 1024
"""For each engine's versions."""
POLL_SECONDS = 10.0

# A machine's devices would otherwise each send it the runtime, and keep it too busy for the others' logins.
_installs = Slots(at_once=2, longest_seconds=10.0)


async def open_transport(device: Device) -> Transport:
    if not isinstance(device.address, Ssh):
        return LocalTransport()
    from farm.devices.ssh import SshTransport  # Slow to import, and most processes open no login.

    return await SshTransport.open(device.address)


class ManagedDevice:
    def __init__(self, device: Device, owner: str) -> None:
        """`owner` stays the same across reconnections, so that an abandoned lease can be ended."""
        self._device = device
        self._owner = owner
        self._opened = contextlib.AsyncExitStack()
        self._standby: asyncio.Task[Agent] | None = None
        self._reserving: Agent | None = None
        self._hashed: set[str] = set()
        limit = device.env.get("FARM_DEVICE_CACHE_MB", str(DEFAULT_CACHE_MB))
        if not limit.isdecimal():
            raise InputError(f'env: FARM_DEVICE_CACHE_MB must be a whole number, not "{limit}"')
        self._cache_bytes = int(limit) * 1024 * 1024

    async def connect(self) -> Facts:
        self._transport = await open_transport(self._device)
        self._opened.push_async_callback(self._transport.close)
        self._console = self._opened.enter_context(contextlib.closing(Console(self._transport)))
        async with _installs.taken(self._device.address):
            self._installation = await install(self._console, self._device)
            self._standby = self._start_agent()
            return replace(self._installation.facts, niceness=(await self._standby).niceness)

    async def lost(self) -> Unreachable:
        return await self._transport.lost()

    def rest(self, seconds: float) -> None:
        self._transport.expect_answers_every(seconds)

    async def take(self, more: bool = False) -> Agent:
        self._transport.expect_answers_every(0)
        agent, _ = await self._ready_agent()
        # The next one starts while this lease is still loading, long before it times anything.
        self._standby = self._standby or self._start_agent()
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(agent.abandon)
            if more and not self._reserving and (command := self._installation.reserve_command):
                self._reserving = await Agent.reserve(self._transport, command, self._owner)
            await agent.lock(self._owner, reserved=self._reserving is not None)
            on_failure.pop_all()
        if not more:
            self.release()
        return agent

    def release(self) -> None:
        if self._reserving:
            self._reserving.abandon()
            self._reserving = None

    async def spare(self) -> Agent | None:
        agent, taken = await self._ready_agent()
        if not taken:
            self._standby = self._standby or self._start_agent()
            return agent
        if self._standby:
            agent.abandon()
        else:
            self._standby = asyncio.create_task(asyncio.sleep(0, agent))
        return None

    async def poll(self, opening: bool = False) -> Telemetry | None:
        try:
            output = await self._console.run(
                sensing(self._device, snapshot.poll_script(opening=opening)), POLL_SECONDS
            )
        except (ScriptFailed, Unreachable):
            return None
        return telemetry.read(snapshot.parse(output), self._device)

    async def send(
        self, bundle: Bundle, folder: Path, rehash: bool, beside: Sequence[str] = (), engine: str = ""
    ) -> Delivery:
        """An engine's libraries are hashed once for each connection, since that takes a board seconds."""
        sources = {file.name: folder / file.name for file in bundle.files}
        part, limit = (
            (f"engines/{engine}", ENGINE_CACHE_BYTES) if engine else ("artifacts", self._cache_bytes)
        )
        cache, rehash = f"{self._installation.workdir}/{part}", rehash and bundle.digest not in self._hashed
        user = file_name(self._device)
        delivery = await files.deliver(self._console, bundle, sources, cache, limit, user, rehash, beside)
        if engine:
            self._hashed.add(bundle.digest)
        return delivery

    async def close(self) -> None:
        self.release()
        standby, self._standby = self._standby, None
        if standby and not standby.cancel() and not standby.cancelled() and not standby.exception():
            standby.result().abandon()
        await self._opened.aclose()

    def _start_agent(self) -> asyncio.Task[Agent]:
        return asyncio.create_task(Agent.start(self._transport, self._installation.agent_command))

    async def _ready_agent(self) -> tuple[Agent, bool]:
        """An agent that has just answered, and whether someone is timing on the machine."""
        starting, self._standby = self._standby or self._start_agent(), None
        with contextlib.suppress(Unreachable):
            agent = await starting
            return agent, await agent.machine_is_taken()
        # The waiting agent was killed, or the folder was wiped under it.
        self._installation = await install(self._console, self._device)
        agent = await self._start_agent()
        return agent, await agent.machine_is_taken()
