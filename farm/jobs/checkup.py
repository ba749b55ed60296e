"""Walks a device through every step of a job, and stops at the first that fails."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from farm.core.errors import FarmError, FarmStopped, Unreachable, WrongResult
from farm.core.lab.device import Device
from farm.core.lab.telemetry import Telemetry
from farm.core.runs.artifact import BuildRequest
from farm.core.runs.job import RunOptions
from farm.core.runs.variant import Variant
from farm.core.runs.workload import Matmul, Workload
from farm.jobs import control_files
from farm.jobs.session import DeviceSession
from farm.jobs.workers import Workers
from farm.measure.tasks import TimingTask

STEPS = ("reach", "login", "runtime", "compile", "run", "verify", "telemetry")
_STEP_OF = dict.fromkeys(
    ("name", "connect", "site", "farm", "inventory", "drained", "link"), "reach"
) | dict.fromkeys(("host key", "login"), "login")
_TRIAL = Workload("check", Matmul(m=64, n=64, k=64))


@dataclass(frozen=True)
class Step:
    name: str
    passed: bool
    detail: str


@dataclass(frozen=True)
class Checkup:
    device: str
    steps: tuple[Step, ...]
    """Up to the first that failed."""
    warnings: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return all(step.passed for step in self.steps)


async def check(workers: Workers, devices: Sequence[Device]) -> list[Checkup]:
    return await asyncio.gather(*(_check(workers, device) for device in devices))


async def _check(workers: Workers, device: Device) -> Checkup:
    details: dict[str, str] = {}
    step, warnings = "runtime", tuple[str, ...]()
    try:
        with DeviceSession(
            workers, device.name, RunOptions(timeout_seconds=120), despite_drain=True
        ) as session:
            facts = await session.ready()
            warnings = facts.warnings + (("it is drained",) if device.name in control_files.drained() else ())
            details["runtime"] = f"{facts.model or 'an RPC server'} ({facts.platform.arch})"
            step = "compile"
            deployment = await session.build(BuildRequest(_TRIAL, Variant(), facts.platform))
            details["compile"] = "a 64x64 matmul"
            step = "run"
            measured = (await session.measure(deployment, TimingTask())).measured
    except FarmStopped:
        raise
    except FarmError as error:
        if isinstance(error, WrongResult):
            step = "verify"
        elif isinstance(error, Unreachable) and step == "runtime":
            step = _STEP_OF.get(error.step, step)
        passed = [Step(name, True, details.get(name, "")) for name in STEPS[: STEPS.index(step)]]
        return Checkup(device.name, (*passed, Step(step, False, str(error))), warnings)
    details["verify"] = f"largest error {measured.max_abs_error:.2g}"
    readings = measured.process.after if measured.process else None
    steps = [Step(name, True, details.get(name, "")) for name in STEPS[:-1]]
    return Checkup(device.name, (*steps, _telemetry_step(device, readings)), warnings)


def _telemetry_step(device: Device, readings: Telemetry | None) -> Step:
    if not device.managed:
        return Step("telemetry", True, "none: someone else's RPC server has no telemetry")
    if readings is None:
        return Step("telemetry", False, "the poll failed or timed out; `farm probe` shows what can be read")
    kinds = {
        "temperature": readings.temperature_celsius,
        "power": readings.power_watts,
        "energy": readings.energy_joules,
        "frequency": readings.frequency_hertz,
        "utilization": readings.utilization_ratio,
        "load": readings.load_average is not None,
        "memory": readings.memory_total_bytes,
    }
    return Step("telemetry", True, ", ".join(kind for kind, found in kinds.items() if found) or "no sensors")
