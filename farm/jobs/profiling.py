"""Times a workload operator by operator. It stores no result."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from farm.core import folders
from farm.core.artifact import BuildRequest
from farm.core.device import Device
from farm.core.errors import JobError
from farm.core.job import RunOptions
from farm.core.platform import Facts
from farm.core.variant import Variant
from farm.core.workload import Compute, Schedule, Suite, Workload
from farm.jobs.rotation import Side, rotate
from farm.jobs.session import DeviceSession
from farm.jobs.workers import Workers
from farm.measure.tasks import KernelTime, Measured, ProfilingTask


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
    parameters: Mapping[str, str] = field(default_factory=dict)
    compute: Compute = Compute.FLOAT32

    @property
    def sum_seconds(self) -> float:
        return sum(time.seconds * time.kernel.calls for time in self.kernels)


async def profile(
    workers: Workers, suite: Suite, devices: Sequence[Device], options: RunOptions
) -> list[Profile]:
    variants = [Variant(each, compute=compute) for each in suite.schedules for compute in suite.computes]

    async def on(device: Device) -> list[Profile]:
        with DeviceSession(workers, device.name, options) as session:
            return [found for each in suite.workloads for found in await _profile(session, each, variants)]

    return [found for some in await asyncio.gather(*map(on, devices)) for found in some]


async def _profile(session: DeviceSession, workload: Workload, variants: Sequence[Variant]) -> list[Profile]:
    """The variants go back to back."""
    sides: dict[Side, Variant] = {}
    found: dict[Variant, Measured | JobError] = {}
    try:
        platform = (await session.ready()).platform
        for variant in variants:
            request = BuildRequest(workload, variant, platform, per_kernel=True, records=folders.records())
            try:
                sides[Side(workload.name, await session.build(request), ProfilingTask)] = variant
            except JobError as error:
                found[variant] = error
        async for side in rotate(session, list(sides)):
            side.done = True
            found[sides[side]] = side.error or side.outcomes.popitem()[1].measured
    except JobError as error:
        found = {variant: found.get(variant, error) for variant in variants}
    named = Profile(session.name, workload.name, Schedule.DEFAULT, parameters=workload.parameters)
    return [
        _described(session, replace(named, schedule=v.schedule, compute=v.compute), found[v])
        for v in variants
    ]


def _described(session: DeviceSession, named: Profile, found: Measured | JobError) -> Profile:
    if isinstance(found, JobError):
        return replace(named, error=f"{found.status}: {found}")
    return replace(
        named,
        whole_seconds=found.call_seconds,
        kernels=tuple(sorted(found.kernels, key=lambda time: -time.seconds * time.kernel.calls)),
        verified=found.max_abs_error is not None,
        marks=_marks(session.device, session.facts, found.max_abs_error is not None),
    )


def _marks(device: Device, facts: Facts, verified: bool) -> tuple[str, ...]:
    gpu = facts.platform.gpu
    marks = {"emulated": device.emulator, "cpu_opencl": gpu and gpu.is_cpu, "unverified": not verified}
    return tuple(mark for mark, holds in marks.items() if holds)
