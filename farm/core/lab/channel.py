"""The two sides of a lease: the farm's own devices and other people's RPC servers both fit them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from farm.core.errors import Unreachable
from farm.core.lab.platform import Facts
from farm.core.lab.telemetry import Telemetry
from farm.core.runs.bundle import Bundle

LEASE_SECONDS = 3600.0
"""A lease's deadline unless its client gives one."""
WAIT_SECONDS = 4 * 3600.0
"""The longest wait for a device, in a queue or for a machine's lock."""


@dataclass(frozen=True)
class Ending:
    """How a lease ended. Only `lost` is the device's own fault."""

    how: Literal["finished", "crashed", "deadline", "lost", "cancelled"]
    detail: str = ""
    fault: Unreachable | None = None
    """Where it is `lost`."""
    output: str = field(default="", compare=False)
    """What the process printed."""
    out_of_memory: bool = False

    @classmethod
    def lost(cls, fault: Unreachable) -> Ending:
        return cls("lost", str(fault), fault)


@dataclass(frozen=True)
class Delivery:
    folder: str
    """Where the files are on the device."""
    bytes_sent: int


class Channel(Protocol):
    """TVM RPC to one fresh process on a device. Once that process is gone, reads return nothing."""

    async def serve(self, seconds: float) -> None:
        """Start serving, with this deadline."""

    async def read(self) -> bytes: ...

    async def write(self, data: bytes) -> None: ...

    async def close(self) -> Ending: ...


class Endpoint(Protocol):
    """One connection to a device. Whatever is the device's own fault raises Unreachable."""

    async def connect(self) -> Facts | None:
        """Make it ready for leases. None where it cannot be probed."""

    async def lost(self) -> Unreachable:
        """Wait until the connection breaks, and say how."""

    def rest(self, seconds: float) -> None:
        """Until the next `take`, a quiet link need only be tried this often."""

    async def take(self, more: bool = False) -> Channel:
        """Wait for the machine. With `more`, nobody else gets it before the next `take`, or `release`."""

    def release(self) -> None: ...

    async def spare(self) -> Channel | None:
        """A channel for a health check, or None where that would disturb someone."""

    async def poll(self, opening: bool = False) -> Telemetry | None:
        """An `opening` poll comes just before a timing."""

    async def send(
        self, bundle: Bundle, folder: Path, rehash: bool, beside: Sequence[str] = (), engine: str = ""
    ) -> Delivery | None:
        """Send an artifact's files, or an `engine`'s libraries. Return None if only RPC can upload them."""

    async def close(self) -> None: ...
