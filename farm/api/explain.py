"""Explaining a compilation, which needs no running farm."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from farm import config
from farm.api.own_compiler import in_compiler, resolve_target
from farm.api.probing import probe
from farm.core import folders
from farm.core.artifact import BuildRequest, Explanation
from farm.core.device import Backend, Device, Target
from farm.core.errors import FarmError, InputError
from farm.core.job import RunOptions
from farm.core.variant import Variant
from farm.core.workload import Schedule, Workload
from farm.engines.work import checking, evaluating, explaining
from farm.workloads import snapshots

EXPLAINED_CUDA_ARCH = "sm_80"
"""For a bare `cuda`, where nothing will run. TVM would pick sm_50."""


def explain(
    workload: Workload | str | Path,
    where: Device | Target | str,
    schedule: Schedule | str = Schedule.DEFAULT,
    source: bool = False,
) -> Explanation:
    """Compile afresh for a device, or for a bare target, which needs no hardware."""
    suite = config.load_workloads([] if isinstance(workload, Workload) else [workload], [schedule])
    if not isinstance(workload, Workload):
        if len(suite.workloads) > 1:
            raise InputError(f"{workload} holds several workloads; explain each of load_workloads() in turn")
        (workload,) = suite.workloads
    if isinstance(where, Device):
        (found,) = probe([where])
        if found.facts is None or (found.error and where.backend is not Backend.CPU):
            raise FarmError(f"{where.name}: {found.error}")
        platform = found.facts.platform
    else:
        target = config.parse_target(where) if isinstance(where, str) else where
        if target in ("cuda", {"kind": "cuda"}):
            target = {"kind": "cuda", "arch": EXPLAINED_CUDA_ARCH}
        platform = resolve_target(target, None)
    in_compiler(checking(workload))
    workload = replace(workload, snapshot=snapshots.take(workload))
    if evaluate := evaluating(workload, RunOptions.build_timeout_seconds):
        workload = replace(workload, snapshot=in_compiler(evaluate))
    request = BuildRequest(workload, Variant(suite.schedules[0]), platform, records=folders.records())
    return in_compiler(explaining(request, source, RunOptions.build_timeout_seconds))
