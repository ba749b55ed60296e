"""Finds what is wrong with a run's input before any of its jobs starts."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Sequence

from farm.core.device import Device
from farm.core.errors import InputError, JobError
from farm.core.workload import Conv2d, Matmul, Network, Workload
from farm.engines.work import checking
from farm.jobs.workers import Workers


async def check_input(workers: Workers, workloads: Sequence[Workload], devices: Sequence[Device]) -> None:
    """What only TVM, onnx or the device can tell, before any job runs."""

    async def check_workload(workload: Workload) -> None:
        if isinstance(workload.definition, Matmul | Conv2d | Network):  # A cached run needs no compiler.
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
