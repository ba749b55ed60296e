"""From a workload and a device or target to a build, for what needs no running farm."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from farm import config
from farm.api import modules
from farm.api.own_compiler import in_compiler, resolve_target
from farm.api.probing import probe
from farm.config import run_keys
from farm.config.targets import parse_target
from farm.core.errors import FarmError, InputError
from farm.core.lab.device import Backend, Device, Target
from farm.core.lab.platform import Facts
from farm.core.runs.artifact import BuildRequest
from farm.core.runs.job import RunOptions
from farm.core.runs.variant import Variant
from farm.core.runs.workload import Compute, Schedule, Workload
from farm.core.system import folders
from farm.engines.work import checking, evaluating
from farm.workloads import snapshots


def build_request(
    workload: Workload | str | Path,
    where: Device | Target | str,
    schedule: Schedule | str,
    compute: str,
    is_judged: bool = False,
) -> tuple[BuildRequest, Facts]:
    """`is_judged` says that its accuracy will be asked for, if it has a lower precision or a tolerance."""
    suite = config.load_workloads([modules.as_argument(workload)], [schedule])
    if len(suite.workloads) > 1:
        raise InputError(f"{workload} holds several workloads; give each of load_workloads() in turn")
    (workload,) = suite.workloads
    facts = _facts(where)
    in_compiler(checking(workload))
    workload = replace(workload, snapshot=snapshots.take(workload))
    variant = Variant(suite.schedules[0], compute=run_keys.given_keys(computes=[compute]).computes[0])
    to_score = is_judged and (variant.compute != Compute.FLOAT32 or workload.tolerance is not None)
    if evaluate := evaluating(workload, RunOptions.build_timeout_seconds, to_score=to_score):
        workload = replace(workload, snapshot=in_compiler(evaluate))
    records = folders.records() if variant.schedule is Schedule.TUNED else None
    return BuildRequest(workload, variant, facts.platform, records=records), facts


def _facts(where: Device | Target | str) -> Facts:
    if not isinstance(where, Device):
        target = parse_target(where) if isinstance(where, str) else where
        return Facts.with_platform(None, resolve_target(target, None))
    (found,) = probe([where])
    if found.facts is None or (found.error and where.backend is not Backend.CPU):
        raise FarmError(f"{where.name}: {found.error}")
    return found.facts
