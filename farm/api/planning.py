"""From what a run is asked to do, to its plan. Imports neither Ray nor TVM."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from farm.config import run_keys
from farm.core.errors import InputError, Status
from farm.core.lab.device import Backend, Device
from farm.core.runs.job import Job, Plan
from farm.core.runs.result import JobName, Run, Unpaired
from farm.core.runs.variant import Variant
from farm.core.runs.workload import Compute, Schedule, Suite
from farm.engines import kept
from farm.registry import Engine
from farm.results import Store


@dataclass(frozen=True)
class Baselines:
    """Where the jobs of a run find the kept artifacts to be timed against."""

    reference: str
    good: Mapping[JobName, str]
    """The newest run in which each job was good, with the newest first."""
    tried: Mapping[JobName, str]
    """The newest run that had each job at all, with the newest first."""


def baselines(against: str | None, fail_on_regression: float | None = None) -> Baselines | None:
    """Look up `against`. A label stands for all of its runs, and any other name for one run."""
    if fail_on_regression is not None and not 0 <= fail_on_regression < math.inf:
        raise InputError(f"--fail-on-regression takes a percentage of 0 or more, not {fail_on_regression:g}")
    if against is None:
        if fail_on_regression is not None:
            raise InputError("--fail-on-regression needs --against, with the run to compare with")
        return None
    with Store() as store:
        named = store.run(against)
        if named.label == against:
            jobs = [(job.name, job.run, job.ok) for job in store.labelled_jobs(against)]
        else:
            jobs = [(r.job_name, named.id, r.status is Status.OK) for r in named.results if not r.is_kept]
    good = {name: run_id for name, run_id, ok in jobs if ok}
    tried: dict[JobName, str] = {}
    for name, run_id, _ in jobs:
        tried.setdefault(name, run_id)
    if not good:
        raise InputError(f'no job of "{against}" has been timed, so there is nothing to time against')
    if not any(map(kept.has_artifacts, set(good.values()))):
        why = (
            f"they were removed to stay within {kept.LIMIT_VARIABLE}, or never kept"
            if named.label
            else "only a run with a --label keeps them"
        )
        raise InputError(f"run {named.id} has no kept artifacts: {why}. Run its code again, with --label")
    return Baselines(against, good, tried)


def kept_run(against: str | None, fail_on_regression: float | None = None) -> Run | None:
    """Return the newest run whose kept artifacts `against` stands for."""
    if found := baselines(against, fail_on_regression):
        with Store() as store:
            return store.run(next(iter(found.good.values())))
    return None


def jobs_of(suite: Suite, devices: Sequence[Device]) -> tuple[Job, ...]:
    workloads = [each for workload in suite.workloads for each in workload.at_each_point()]
    for name in (name for name, count in Counter(each.name for each in workloads).items() if count > 1):
        raise InputError(f'a range makes a second workload named "{name}"; rename the first')
    every = [(d.name, w, v) for d in devices for w in workloads for v in _variants(suite, d)]
    return tuple(Job(number, *job) for number, job in enumerate(every))


def timed_against(plan: Plan, found: Baselines) -> Plan:
    """Add each job's kept artifact directly after it, so that the two are timed back to back."""
    own = {(job.device, job.workload.name, job.variant.name): job for job in plan.jobs}
    newest = next((run_id for name, run_id in found.good.items() if name in own), None)
    if newest is None:
        raise InputError(f'"{found.reference}" timed none of these workloads and variants on these devices')
    jobs = []
    for name, job in own.items():
        jobs.append(job)
        if name in found.good:
            jobs.append(replace(job, variant=replace(job.variant, kept=found.good[name])))
    with Store() as store:
        # Several suites may share a label, and this one's last run tells which jobs it had.
        last = store.run(next(run_id for name, run_id in found.tried.items() if name in own))
    unpaired = Unpaired(
        vanished=tuple(r.job_name for r in last.results if not r.is_kept and r.job_name not in own),
        never_good=tuple(name for name in own if name in found.tried and name not in found.good),
    )
    numbered = tuple(replace(job, number=number) for number, job in enumerate(jobs))
    return replace(plan, jobs=numbered, against=newest, unpaired=unpaired)


def _variants(suite: Suite, device: Device) -> Iterator[Variant]:
    """A GPU's code has no threads to sweep."""
    counts: Sequence[int | None] = suite.threads if device.backend is Backend.CPU else ()
    for engine in run_keys.given_keys(engines=suite.engines).engines:
        settings = suite.engine_settings.get(engine, {})
        for schedule in suite.schedules if engine == Engine.TVM else (Schedule.DEFAULT,):
            for compute, threads in itertools.product(suite.computes, counts or (None,)):
                yield Variant(Schedule(schedule), engine, Compute(compute), None, threads, settings)
