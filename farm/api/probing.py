"""What needs no running farm: probing devices and approving host keys."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from farm import config
from farm.api import discovery
from farm.api.own_compiler import resolve_target
from farm.core.errors import FarmError, InputError, Unreachable
from farm.core.lab.device import Device, Ssh
from farm.core.lab.platform import Facts
from farm.core.lab.telemetry import Telemetry
from farm.core.system.loop import Loop
from farm.devices import cpu, snapshot, telemetry
from farm.devices.console import Console
from farm.devices.host_keys import HostKey, UntrustedHost
from farm.devices.install import take_snapshot
from farm.devices.managed import open_transport
from farm.devices.ssh import MAX_HOPS, SshTransport
from farm.hosting import monitor

AT_ONCE = 64


@dataclass(frozen=True)
class Probe:
    name: str
    facts: Facts | None
    telemetry: Telemetry | None = None
    error: str | None = None
    """With `facts` too: it could be identified, but cannot serve a lease."""


def probe(devices: str | Sequence[Device | str], capture: Path | None = None) -> list[Probe]:
    """Connect to each device. `capture` is a folder for its files; with several, one inside for each."""
    given = [devices] if isinstance(devices, str) else devices
    chosen = [device for each in given for device in _devices(each)]

    async def probe_all() -> list[Probe]:
        slots = asyncio.Semaphore(AT_ONCE)

        async def one(device: Device) -> Probe:
            folder = capture and (capture if len(chosen) == 1 else capture / _file_name(device.name))
            async with slots:
                return await _probe(device, folder)

        return await asyncio.gather(*map(one, chosen))

    with contextlib.closing(Loop()) as loop:
        return list(map(_with_target, chosen, loop.wait(probe_all())))


def probe_capture(folder: Path) -> Probe:
    """What probing finds in the files that `capture` saved."""
    device, seen = Device(folder.resolve().name), snapshot.load(folder)
    return Probe(device.name, cpu.identify(seen, device), telemetry.read(seen, device))


def approve_host_keys(addresses: Sequence[Ssh], approve: Callable[[HostKey], bool]) -> None:
    """Offer each unknown key, jump hosts' included. A changed key is never offered."""

    async def unknown_key(address: Ssh) -> HostKey | None:
        try:
            await (await SshTransport.open(address)).close()
        except UntrustedHost as error:
            return None if error.key.changed else error.key
        except Unreachable:
            pass  # Whatever connects next names the step that fails.
        return None

    async def unknown_keys() -> set[HostKey | None]:
        return set(await asyncio.gather(*map(unknown_key, addresses)))

    offered: set[HostKey | None] = {None}
    with contextlib.closing(Loop()) as loop:
        for _ in range(MAX_HOPS):
            keys = [key for key in loop.wait(unknown_keys()) - offered if key]
            offered.update(keys)
            approved = [key for key in sorted(keys, key=lambda key: key.pattern) if approve(key)]
            for key in approved:
                try:
                    key.trust()
                except OSError as error:
                    raise FarmError(f"cannot write {key.file}: {error.strerror}") from None
            if not approved:
                return


def _devices(given: Device | str) -> Sequence[Device]:
    return [given] if isinstance(given, Device) else config.select(discovery.current_inventory(None), [given])


async def _probe(device: Device, capture: Path | None) -> Probe:
    found = Probe(device.name, None)
    endpoint = monitor.endpoint_of(device, "probe")
    try:
        if device.managed:
            # On its own first, so that a board without a runtime can still be captured and identified.
            async with contextlib.AsyncExitStack() as stack:
                transport = await open_transport(device)
                stack.push_async_callback(transport.close)
                console = stack.enter_context(contextlib.closing(Console(transport)))
                seen = await take_snapshot(console, device)
            if capture:
                snapshot.save(seen, capture)
            found = Probe(
                device.name,
                None if device.emulator else cpu.identify(seen, device),
                telemetry.read(seen, device),
            )
        facts = await endpoint.connect()
        await monitor.check(endpoint)
        return replace(found, facts=facts)
    except Unreachable as error:
        return replace(found, error=str(error))
    finally:
        await endpoint.close()


def _with_target(device: Device, found: Probe) -> Probe:
    if device.target is None or (found.error and device.managed):
        return found
    try:
        platform = resolve_target(device.target, found.facts.platform if found.facts else None)
    except InputError as error:
        raise InputError(device.locate(str(error))) from None
    return replace(found, facts=Facts.with_platform(found.facts, platform))


def _file_name(name: str) -> str:
    return name.replace("%", "%25").replace("/", "%2F") if name.strip(".") else name.replace(".", "%2E")
