"""Leases that store no result: checking a device, and profiling a workload on it."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace

from farm.core import folders
from farm.core.artifact import BuildRequest
from farm.core.device import Device
from farm.core.errors import FarmError, JobError, Unreachable, WrongResult
from farm.core.job import RunOptions
from farm.core.platform import Facts
from farm.core.telemetry import Telemetry
from farm.core.workload import Matmul, Schedule, Suite, Workload
from farm.jobs.workers import Workers, refuse_oversized, user_name
from farm.measure.tasks import KernelTime, ProfilingTask, TimingTask

STEPS = ("reach", "login", "runtime", "compile", "run", "verify", "telemetry")
_STEP_OF = dict.fromkeys(("name", "connect", "site", "farm", "drained", "link"), "reach") | dict.fromkeys(
    ("host key", "login"), "login"
)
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


@dataclass(frozen=True)
class Profile:
    device: str
    workload: str
    schedule: Schedule
    error: str | None = None
    whole_seconds: float | None = None
    kernels: tuple[KernelTime, ...] = ()
    """The costliest first, over all its calls."""
    verified: bool = False
    marks: tuple[str, ...] = ()

    @property
    def sum_seconds(self) -> float:
        return sum(time.seconds * time.kernel.calls for time in self.kernels)


async def check(workers: Workers, devices: Sequence[Device]) -> list[Checkup]:
    return await asyncio.gather(*(_check(workers, device) for device in devices))


async def profile(
    workers: Workers, suite: Suite, devices: Sequence[Device], options: RunOptions
) -> list[Profile]:
    async def on(device: Device) -> list[Profile]:
        return [
            await _profile(workers, device, w, s, options) for w in suite.workloads for s in suite.schedules
        ]

    return [found for some in await asyncio.gather(*map(on, devices)) for found in some]


async def _check(workers: Workers, device: Device) -> Checkup:
    details: dict[str, str] = {}
    step, warnings = "runtime", tuple[str, ...]()
    try:
        facts = await workers.ready(device.name)
        warnings = facts.warnings
        details["runtime"] = f"{facts.model or 'an RPC server'} ({facts.platform.arch})"
        step = "compile"
        options = RunOptions(timeout_seconds=120)
        request = BuildRequest(_TRIAL, Schedule.DEFAULT, facts.platform)
        artifact = await workers.build(request, options.build_timeout_seconds)
        details["compile"] = "a 64x64 matmul"
        step = "run"
        measured = (await workers.measure(device.name, artifact, TimingTask(), user_name(), options)).measured
    except FarmError as error:
        if isinstance(error, WrongResult):
            step = "verify"
        elif isinstance(error, Unreachable) and step == "runtime":
            step = _STEP_OF.get(str(error).partition(":")[0], step)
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


async def _profile(
    workers: Workers, device: Device, workload: Workload, schedule: Schedule, options: RunOptions
) -> Profile:
    described = Profile(device.name, workload.name, schedule)
    try:
        facts = await workers.ready(device.name)
        request = BuildRequest(workload, schedule, facts.platform, per_kernel=True, records=folders.records())
        artifact = await workers.build(request, options.build_timeout_seconds)
        refuse_oversized(artifact, facts)
        measured = (
            await workers.measure(device.name, artifact, ProfilingTask(), user_name(), options)
        ).measured
    except JobError as error:
        return replace(described, error=f"{error.status}: {error}")
    return replace(
        described,
        whole_seconds=measured.call_seconds,
        kernels=tuple(sorted(measured.kernels, key=lambda time: -time.seconds * time.kernel.calls)),
        verified=measured.max_abs_error is not None,
        marks=_marks(device, facts, measured.max_abs_error is not None),
    )


def _marks(device: Device, facts: Facts, verified: bool) -> tuple[str, ...]:
    gpu = facts.platform.gpu
    marks = {"emulated": device.emulator, "cpu_opencl": gpu and gpu.is_cpu, "unverified": not verified}
    return tuple(mark for mark, holds in marks.items() if holds)
