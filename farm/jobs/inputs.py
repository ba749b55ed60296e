"""Checks a run's input and reads its sources, once, before any of its jobs starts."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Collection, Sequence
from dataclasses import replace

from farm.core import folders
from farm.core.device import Device
from farm.core.errors import InputError, JobError, Status
from farm.core.job import Job, Plan, RunOptions
from farm.core.workload import Conv2d, Matmul, Network, Snapshot, Suite, Workload
from farm.engines.work import checking, evaluating
from farm.jobs.waiting import Wait
from farm.jobs.workers import Workers
from farm.results import logs
from farm.workloads import snapshots


async def read_inputs(
    workers: Workers,
    suite: Suite,
    devices: Sequence[Device],
    options: RunOptions,
    run_id: str | None = None,
    warm: bool = False,
) -> Suite:
    """Each workload with its snapshot. `warm` says that the farm's compiler has already started."""
    await _check(workers, suite.workloads, devices, warm)
    return replace(suite, workloads=tuple(await read_sources(workers, suite.workloads, options, run_id)))


async def read_sources(
    workers: Workers, workloads: Sequence[Workload], options: RunOptions, run_id: str | None = None
) -> list[Workload]:
    copying = asyncio.Lock()  # A sweep's workloads share their files, which only the first has to read.

    async def read(workload: Workload) -> Workload:
        try:
            async with copying:
                workload = replace(workload, snapshot=await asyncio.to_thread(snapshots.take, workload))
            log = logs.of_python(run_id, workload.name) if run_id else None
            if evaluate := evaluating(workload, options.build_timeout_seconds, log):
                snapshot = await Wait(options).through(
                    workers.work(evaluate), lambda: workers.hindrance(None, "")
                )
                workload = replace(workload, snapshot=snapshot)
        except (JobError, InputError) as error:  # It costs only its own jobs.
            status = error.status if isinstance(error, JobError) else Status.BUILD_FAILED
            taken = workload.snapshot or Snapshot(folders.sources())
            return replace(workload, snapshot=replace(taken, failure=(status, str(error))))
        return workload

    return await asyncio.gather(*(read(replace(workload, snapshot=None)) for workload in workloads))


async def for_resuming(workers: Workers, plan: Plan, done: Collection[int]) -> Plan:
    """The rest of a run is built from the same sources as its start, or not at all."""
    lacking = await asyncio.to_thread(_lacking, [job for job in plan.jobs if job.number not in done])
    again = await read_sources(workers, lacking, plan.options)
    for before, now in zip(lacking, again, strict=True):
        if before.snapshot and not before.snapshot.failure and _sources(before) != _sources(now):
            raise InputError(
                f'workload "{now.name}" has changed since the run began, and what it was has left the '
                "cache; start a new run"
            )
    by_name = {workload.name: workload for workload in again}
    return replace(
        plan, jobs=tuple(replace(j, workload=by_name.get(j.workload.name, j.workload)) for j in plan.jobs)
    )


def _lacking(jobs: Sequence[Job]) -> list[Workload]:
    workloads = {job.workload.name: job.workload for job in jobs}.values()
    return [each for each in workloads if not (each.snapshot and snapshots.is_present(each.snapshot))]


def _sources(workload: Workload) -> object:
    return workload.snapshot and (workload.snapshot.files, workload.snapshot.evaluation_digest)


async def _check(
    workers: Workers, workloads: Sequence[Workload], devices: Sequence[Device], warm: bool
) -> None:
    """What only TVM, onnx or the device can tell, before any job runs."""

    async def check_workload(workload: Workload) -> None:
        # A cached run of these needs no compiler, so none is started for them.
        if not warm and isinstance(workload.definition, Matmul | Conv2d | Network):
            await asyncio.to_thread(_check_built_in, workload)
            return
        # A file that crashes its checker will crash its own build too, and nobody else's.
        with contextlib.suppress(JobError):
            await workers.work(checking(workload))

    async def check_device(device: Device) -> None:
        with contextlib.suppress(JobError):
            await workers.reach(device.name)

    checks = [check_workload(workload) for workload in workloads]
    checks += [check_device(d) for d in devices if d.target is not None or d.cores is not None]
    failures = [error for error in await asyncio.gather(*checks, return_exceptions=True) if error]
    for failure in failures:
        if not isinstance(failure, InputError):
            raise failure
    if failures:
        raise InputError("\n".join(map(str, failures)))


def _check_built_in(workload: Workload) -> None:
    from farm.workloads.check import check_workload  # It imports onnx, which the actors have no use for.

    check_workload(workload)
