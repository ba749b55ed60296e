"""From what a run is asked to do, to its plan. Imports neither Ray nor TVM."""

from __future__ import annotations

import contextlib
import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace

from farm.core.device import Backend, Device
from farm.core.errors import InputError, Status
from farm.core.job import Job, RunOptions, Sampling
from farm.core.result import Run, RunState
from farm.core.variant import Variant
from farm.core.workload import Compute, Engine, Schedule, Suite, Usage
from farm.engines import kept
from farm.results import Store


def kept_run(against: str | None, fail_on_regression: float | None = None) -> Run | None:
    """The run that `against` names. A label stands for its newest run that has finished."""
    if fail_on_regression is not None and not 0 <= fail_on_regression < math.inf:
        raise InputError(f"--fail-on-regression takes a percentage of 0 or more, not {fail_on_regression:g}")
    if against is None:
        if fail_on_regression is not None:
            raise InputError("--fail-on-regression needs --against, with the run to compare with")
        return None
    with Store() as store:
        found = store.run(against)
        with contextlib.suppress(InputError):  # None has finished.
            earlier = (store.run(f"{against}~{back}") for back in itertools.count(1))
            if found.label == against and found.state is not RunState.FINISHED:
                found = next(run for run in earlier if run.state is RunState.FINISHED)
    if not kept.has_artifacts(found.id):
        why = (
            f"they were removed to stay within {kept.LIMIT_VARIABLE}, or never kept"
            if found.label
            else "only a run with a --label keeps them"
        )
        raise InputError(f"run {found.id} has no kept artifacts: {why}. Run its code again, with --label")
    return found


def jobs_of(suite: Suite, devices: Sequence[Device], against: Run | None) -> tuple[Job, ...]:
    """Each kept artifact directly follows its new one, so that the two are timed back to back."""
    timed = {
        (r.device, r.workload, r.schedule)
        for r in (against.results if against else ())
        if r.status is Status.OK
    }

    def variants(device: Device, workload: str) -> Iterator[Variant]:
        for variant in _variants(suite, device):
            yield variant
            if against and (device.name, workload, variant.name) in timed:
                yield replace(variant, kept=against.id)

    every = [(d.name, w, v.name) for d in devices for w in suite.workloads for v in variants(d, w.name)]
    jobs = tuple(Job(number, *job) for number, job in enumerate(every))
    if against and not any(job.variant.kept for job in jobs):
        raise InputError(f"run {against.id} timed none of these workloads and schedules on these devices")
    return jobs


def _variants(suite: Suite, device: Device) -> Iterator[Variant]:
    """A GPU's code has no threads to sweep."""
    counts: Sequence[int | None] = suite.threads if device.backend is Backend.CPU else ()
    for engine in map(Engine, suite.engines):
        for schedule in suite.schedules if engine is Engine.TVM else (Schedule.DEFAULT,):
            for compute, threads in itertools.product(suite.computes, counts or (None,)):
                yield Variant(schedule, engine, Compute(compute), threads=threads)


def options_for(usage: Usage, options: RunOptions) -> RunOptions:
    if usage != Usage() and options.sampling.cold_cache:
        raise InputError("--cold-cache does not go with a rate, a duration or copies")
    if not usage.duration_seconds:
        return options
    return replace(
        options,
        timeout_seconds=options.timeout_seconds + usage.duration_seconds,
        sampling=Sampling(0.0, sys.float_info.max, 1, 1),
    )
