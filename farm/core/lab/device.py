"""A device as the inventory describes it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal

DEFAULT_WORKDIR = "~/.cache/tvm-farm/device"

Target = Mapping[str, Any]
"""A TVM target as JSON values. A GPU's target holds its CPU's under `host`."""


class Backend(StrEnum):
    CPU = "cpu"
    CUDA = "cuda"
    OPENCL = "opencl"


@dataclass(frozen=True)
class Local:
    """The machine that the device's site runs on."""


@dataclass(frozen=True)
class Ssh:
    """An SSH login. What is None is left to ~/.ssh/config and OpenSSH's defaults."""

    host: str
    port: int | None = None
    user: str | None = None
    identity_file: Path | None = None
    known_hosts: Path | None = None
    jump: tuple[Ssh, ...] = ()
    """Jump hosts, nearest first."""


@dataclass(frozen=True)
class RpcServer:
    """A TVM RPC server that someone else started."""

    host: str
    port: int
    key: str = ""


@dataclass(frozen=True)
class TrackerKey:
    """A key on someone else's TVM tracker."""

    host: str
    port: int
    key: str


@dataclass(frozen=True)
class Device:
    name: str
    address: Local | Ssh | RpcServer | TrackerKey = Local()
    backend: Backend = Backend.CPU
    index: int = 0
    allow_cpu_opencl: bool = False
    target: Target | str | None = None
    """A mapping, the name of a TVM tag, or None to use what the probe finds."""
    threads: int | None = None
    cores: tuple[int, ...] | Literal["big", "little"] | None = None
    pool: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    arch: str | None = None
    """As Linux's `uname -m` spells it."""
    emulator: tuple[str, ...] = ()
    workdir: str = DEFAULT_WORKDIR
    env: Mapping[str, str] = field(default_factory=dict)
    runtime_dir: str | None = None
    site: str | None = None
    exclusive: bool = True
    enabled: bool = True
    power_cycle: str | None = None
    origin: str = field(default="", compare=False)
    """`file:line` of the entry, to start error messages with."""
    onnxruntime_dir: str | None = None
    engine_dirs: Mapping[str, str] = field(default_factory=dict)
    """The inventory's other `ENGINE_dir` keys, by engine."""

    @property
    def keys(self) -> tuple[str, ...]:
        """Return the tracker keys that it answers to."""
        return (self.name, self.pool) if self.pool else (self.name,)

    @property
    def managed(self) -> bool:
        """Say whether the farm runs its own agent there."""
        return isinstance(self.address, Local | Ssh)

    def own_runtime(self, engine: str) -> str | None:
        """Return the folder of its own installation of an engine, which is used in place of the farm's."""
        return {"onnxruntime": self.onnxruntime_dir, **self.engine_dirs}.get(engine)

    def connects_like(self, other: Device) -> bool:
        """Say whether the two differ only in what needs no new connection."""
        return replace(self, pool=other.pool, labels=other.labels) == other

    def locate(self, problem: str) -> str:
        """Return a problem with its entry, behind the entry's place."""
        if self.origin and problem.startswith(self.origin):
            return problem
        return f'{self.origin}: device "{self.name}": {problem}'.removeprefix(": ")


@dataclass(frozen=True)
class Inventory:
    devices: tuple[Device, ...]
    """In the file's order, disabled ones included."""
    path: Path | None = None
    """None for the implicit inventory of this machine alone."""


THIS_MACHINE = Inventory((Device("local"),))
