"""Times a workload operator by operator. Its profiles are stored, but are no results."""

from __future__ import annotations

import asyncio
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from farm.core.errors import JobError
from farm.core.lab.device import Device
from farm.core.lab.platform import Facts
from farm.core.runs.artifact import BuildRequest
from farm.core.runs.job import RunOptions
from farm.core.runs.variant import Variant
from farm.core.runs.workload import Compute, Schedule, Suite, Workload
from farm.core.system import folders
from farm.jobs.rotation import Side, rotate
from farm.jobs.session import DeviceSession
from farm.jobs.workers import Workers
from farm.measure.tasks import KernelTime, ProfilingTask
from farm.results import Store
from farm.results.analysis.disturbances import noise_warning
from farm.results.storage.profiles import StoredProfile, profile_key

PROCESSES = 3
"""Processes differ more than the rounds within one."""
BUDGET_SECONDS = 10.0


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
    warnings: tuple[str, ...] = ()

    @property
    def variant(self) -> str:
        return Variant(self.schedule, compute=self.compute).name

    @property
    def sum_seconds(self) -> float:
        return sum(each.seconds * each.kernel.calls for each in self.kernels)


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
    found: dict[Variant, Side | JobError] = {}
    try:
        platform = (await session.ready()).platform
        for variant in variants:
            request = BuildRequest(workload, variant, platform, per_kernel=True, records=folders.records())
            try:
                sides[Side(workload.name, await session.build(request), ProfilingTask)] = variant
            except JobError as error:
                found[variant] = error
        async for side in rotate(session, list(sides)):
            spent = sum(outcome.seconds for outcome in side.outcomes.values())
            side.done |= side.rounds >= PROCESSES or spent > BUDGET_SECONDS
            found[sides[side]] = side.error or side
    except JobError as error:
        found = {variant: found.get(variant, error) for variant in variants}
    named = Profile(session.name, workload.name, Schedule.DEFAULT, parameters=workload.parameters)
    return [
        _described(session, replace(named, schedule=v.schedule, compute=v.compute), found[v])
        for v in variants
    ]


def _described(session: DeviceSession, named: Profile, found: Side | JobError) -> Profile:
    if isinstance(found, JobError):
        return replace(named, error=f"{found.status}: {found}")
    processes = [outcome.measured for outcome in found.outcomes.values()]
    kernels = [
        KernelTime(times[0].kernel, statistics.median(each.seconds for each in times))
        for times in zip(*(process.kernels for process in processes), strict=True)
    ]
    kernels.sort(key=lambda each: -each.seconds * each.kernel.calls)
    wholes, verified = [each.call_seconds for each in processes], processes[0].max_abs_error is not None
    artifact = found.deployment.artifact
    warnings = (*artifact.warnings, *filter(None, [noise_warning(wholes)]))
    key, whole = profile_key(session.name, named.variant, artifact.run_digest), statistics.median(wholes)
    with Store() as store:
        store.add_profile(
            StoredProfile(key, time.time(), whole, tuple((k.kernel, k.seconds) for k in kernels), warnings)
        )
    marks = _marks(session.device, session.facts, verified)
    return replace(
        named, whole_seconds=whole, kernels=tuple(kernels), verified=verified, marks=marks, warnings=warnings
    )


def _marks(device: Device, facts: Facts, verified: bool) -> tuple[str, ...]:
    gpu = facts.platform.gpu
    marks = {"emulated": device.emulator, "cpu_opencl": gpu and gpu.is_cpu, "unverified": not verified}
    return tuple(mark for mark, holds in marks.items() if holds)
