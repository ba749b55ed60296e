"""The leases that the calling thread holds, so that none of its calls waits for one of them."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from farm.core.errors import FarmError, JobError
from farm.core.lab.device import Device, Local, RpcServer
from farm.core.system import locks

MachineOf = Callable[[Device], str]
"""Gives a device's `Facts.machine`. It raises `JobError` for a device that is down."""

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_ADVICE = "Make this call before or after that lease's `with` block"


@dataclass(frozen=True, eq=False)
class _Held:
    device: Device
    machine: str
    """The machine that the lease locks, or nothing for a device that locks none."""
    remote: Any
    thread: threading.Thread

    def lasts(self) -> bool:
        """Ask the device, since a lease can time out or be released inside its `with` block."""
        try:
            self.remote.get_function("tvm.rpc.server.upload")
        except Exception:  # TVM raises many types, each of which means that the session is over.
            return False
        return True

    def locks_controller(self) -> bool:
        # A container has its host's boot id, but a lock of its own.
        return self.machine == _this_machine() and locks.is_locked(Path(locks.MACHINE_LOCK))

    def blocks(self, device: Device, machine_of: MachineOf) -> bool:
        same_server = isinstance(device.address, RpcServer) and device.address == self.device.address
        if same_server or device.connects_like(self.device):
            return True
        if not self.machine or _locked_machine(device, machine_of) != self.machine:
            return False
        return self.locks_controller() or not isinstance(device.address, Local) or bool(device.site)


_held: list[_Held] = []


@contextlib.contextmanager
def holding(device: Device, remote: Any, machine_of: MachineOf) -> Iterator[None]:
    """Record that this thread holds the device. Other threads may wait for it, since this one goes on."""
    held = _Held(device, _locked_machine(device, machine_of), remote, threading.current_thread())
    _held.append(held)
    try:
        yield
    finally:
        _held.remove(held)


def refuse_compiling() -> None:
    """Raise if this thread holds the controller's machine, where nothing compiles meanwhile."""
    for held in _own():
        if held.machine and held.locks_controller():
            raise FarmError(
                f"this call needs the compiler, which would wait for your own lease of {held.device.name}: "
                f"nothing compiles on the controller while it is leased. {_ADVICE}"
            )


def refuse_waiting(devices: Sequence[Device], machine_of: MachineOf) -> None:
    """Raise if a lease of any of these devices would wait for one that this thread holds."""
    if blocked := _blocked(devices, machine_of):
        raise _refusal(*next(iter(blocked.items())))


def obtainable(devices: Sequence[Device], machine_of: MachineOf) -> Sequence[Device]:
    """Return the devices that this thread can lease beside its present leases, or raise if there is none."""
    blocked = _blocked(devices, machine_of)
    if len(blocked) == len(devices):
        raise _refusal(*next(iter(blocked.items())))
    # A tracker does not offer a device that is held, but does offer its neighbours on the machine.
    if all(name == holder.name for name, holder in blocked.items()):
        return devices
    return [device for device in devices if device.name not in blocked]


def _own() -> list[_Held]:
    return [held for held in _held.copy() if held.thread is threading.current_thread() and held.lasts()]


def _blocked(devices: Sequence[Device], machine_of: MachineOf) -> dict[str, Device]:
    return {each.name: held.device for held in _own() for each in devices if held.blocks(each, machine_of)}


def _refusal(name: str, holder: Device) -> FarmError:
    shared = "" if name == holder.name else f", which is on the same machine as {name}"
    return FarmError(f"this call would wait for your own lease of {holder.name}{shared}. {_ADVICE}")


def _locked_machine(device: Device, machine_of: MachineOf) -> str:
    with contextlib.suppress(JobError):
        if device.managed and device.exclusive:
            return machine_of(device)
    return ""


def _this_machine() -> str | None:
    with contextlib.suppress(OSError):
        return _BOOT_ID.read_text().strip()
    return None
