"""Leases for a user's own work: an RPC session, a command, or a copy of files."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from farm.api.connection import Connection
from farm.cluster.retrying import watched
from farm.core.errors import (
    FarmError,
    FarmStopped,
    InputError,
    JobError,
    Unreachable,
    Unsupported,
    WorkerLost,
)
from farm.core.lab.channel import WAIT_SECONDS
from farm.core.lab.device import Device
from farm.core.runs.job import RunOptions
from farm.core.system.network import dialable
from farm.devices.install import file_name
from farm.devices.managed import open_transport
from farm.devices.shell import Transport
from farm.jobs.session import user_name
from farm.jobs.waiting import Wait
from farm.jobs.workers import Workers
from farm.leasing import client, rpc, wire
from farm.leasing.foreign import ForeignChannel
from farm.leasing.queue import Grant

MOST_AT_ONCE = 32

Errand = Callable[[Transport, Device], Awaitable["CommandResult"]]


@dataclass(frozen=True)
class CommandResult:
    device: str
    status: int | None = 0
    """The command's exit status. None where there is an `error`."""
    stdout: bytes = b""
    stderr: bytes = b""
    error: str | None = None

    @property
    def ok(self) -> bool:
        return self.status == 0


async def request(
    connection: Connection,
    key: str,
    devices: Sequence[Device],
    obtainable: Sequence[Device],
    options: RunOptions,
) -> Grant:
    """Lease the first free one of the devices that `key` selects, among those that are `obtainable`."""
    if not all(key in device.keys for device in devices):
        pools = {device.pool for device in devices}
        if len(devices) > 1 and not (key.startswith("pool=") and len(pools) == 1):
            raise InputError(f'"{key}" selects several devices; lease one by its name, or a pool')
        key = devices[0].name if len(devices) == 1 else key.removeprefix("pool=")
    up = await _first_ready(connection, obtainable)
    if len(obtainable) < len(devices):
        key = up.name  # A tracker has no key for a part of a pool.
    return await Wait(options).through(
        _from_tracker(connection, key, up, options.priority, user_name()),
        lambda: connection.hindrance(up.name, ""),
    )


def granted(grant: Grant, devices: Sequence[Device]) -> Device:
    """Return the device that was granted. A standing farm's pool may have gained it since `connect`."""
    unknown = Device("a new device", exclusive=False)
    return next((each for each in devices if grant.ticket.endswith(file_name(each))), unknown)


async def on_each(
    connection: Connection, devices: Sequence[Device], errand: Errand, options: RunOptions
) -> list[CommandResult]:
    """Over a login of this process's own, while a lease keeps every timing off the device's machine."""
    places = asyncio.Semaphore(MOST_AT_ONCE)

    async def on(device: Device) -> CommandResult:
        try:
            async with places:
                with connection.using(device.name):
                    return await _leased(connection, device, errand, options)
        except FarmStopped:
            raise
        except (FarmError, OSError) as error:
            return CommandResult(device.name, None, error=str(error))

    return await watched(asyncio.gather(*map(on, devices)), connection.check)


async def end_leases(connection: Connection, devices: Sequence[Device]) -> dict[str, str]:
    holders = await asyncio.gather(*(connection.farm.end_lease(d.name, user_name()) for d in devices))
    return {
        device.name: holder for device, holder in zip(devices, holders, strict=True) if holder is not None
    }


async def _leased(
    connection: Connection, device: Device, errand: Errand, options: RunOptions
) -> CommandResult:
    if not device.managed:
        raise Unsupported("it is someone else's RPC server, on which the farm has no login")
    await connection.reach(device.name, despite_drain=True)
    seconds, user = options.timeout_seconds, f"{user_name()}, command {secrets.token_hex(2)}"
    async with contextlib.AsyncExitStack() as held:

        async def take() -> ForeignChannel:
            grant = await connection.farm.lease_if_drained(device.name, user)
            channel = ForeignChannel(
                grant or await _from_tracker(connection, device.name, device, options.priority, user)
            )
            held.push_async_callback(channel.close)
            await channel.serve(seconds)
            await asyncio.wait_for(rpc.begin(channel), WAIT_SECONDS)
            return channel

        try:
            channel = await Wait(options).through(take(), lambda: connection.hindrance(device.name, user))
        except (WorkerLost, *wire.BROKEN) as error:
            raise Unreachable("link", f"its lease could not begin: {error}") from None
        transport = await open_transport(device)
        held.push_async_callback(transport.close)
        work, ended = asyncio.ensure_future(errand(transport, device)), asyncio.create_task(channel.read())
        try:
            await asyncio.wait([work, ended], return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                raise FarmError(f"its lease was released, or its {seconds:g} s were over; see --timeout")
            return work.result()
        finally:
            work.cancel()
            ended.cancel()
            await asyncio.wait([work, ended])


async def _from_tracker(connection: Connection, key: str, device: Device, priority: int, user: str) -> Grant:
    try:
        address, token = await connection.farm.tracker(device.site or "")
        return await client.request(dialable(address), f"{token}/{key}" if token else key, user, priority)
    except client.Refused as refusal:
        raise FarmError(str(refusal)) from None
    except (WorkerLost, *wire.BROKEN) as error:
        raise Unreachable(
            "connect", f"the tracker of {device.name} cannot be reached from here: {error}"
        ) from None


async def _first_ready(workers: Workers, devices: Sequence[Device]) -> Device:
    async def ready(device: Device) -> Device:
        await workers.reach(device.name)
        return device

    attempts = [asyncio.create_task(ready(device)) for device in devices]
    try:
        for attempt in asyncio.as_completed(attempts):
            with contextlib.suppress(JobError):
                return await attempt
        raise FarmError(f"{devices[0].name}: {attempts[0].exception()}")
    finally:
        for task in attempts:
            task.cancel()
