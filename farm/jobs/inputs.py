"""Checks a run's input and reads its sources, once, before any of its jobs starts."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from farm.core.errors import BadFile, BadSamples, InputError, JobError, Status
from farm.core.lab.device import Device
from farm.core.runs.job import Job, Plan, RunOptions
from farm.core.runs.workload import Snapshot, Suite, Workload
from farm.core.system import folders
from farm.core.system.drafts import draft_in
from farm.engines.work import checking, evaluating
from farm.jobs.waiting import Wait
from farm.jobs.workers import Workers
from farm.results.storage import logs
from farm.workloads import snapshots
from farm.workloads.precision import holding_out

_PROGRESS_SECONDS = 0.5


async def check_workloads(workers: Workers, suite: Suite) -> None:
    """Raise for all that is wrong with the workloads and that only reading their files can show."""
    for workload in suite.workloads:
        holding_out.check(workload, suite.computes)
    await _report_together(workers.work(checking(workload)) for workload in suite.workloads)


async def check_devices(workers: Workers, devices: Sequence[Device]) -> None:
    """Raise for each `target` or `cores` that does not fit its device."""
    await _report_together(
        workers.reach(d.name) for d in devices if d.target is not None or d.cores is not None
    )


async def read_sources(
    workers: Workers,
    workloads: Sequence[Workload],
    options: RunOptions,
    run_id: str | None = None,
    on_reading: Callable[[str, str], object] | None = None,
) -> list[Workload]:
    """Samples are made ready for scoring only for a run, which has a `run_id`.

    `on_reading` is told a workload's name, and how far the reading of its samples has come.
    """
    copying = asyncio.Lock()  # A sweep's workloads share their files, which only the first has to read.

    async def read(workload: Workload) -> Workload:
        try:
            async with copying:
                workload = replace(workload, snapshot=await asyncio.to_thread(snapshots.take, workload))
            log = logs.of_python(run_id, workload.name) if run_id else None
            with _progress_file(workload, on_reading) as progress:
                if evaluate := evaluating(
                    workload, options.build_timeout_seconds, log, progress, bool(run_id)
                ):
                    snapshot = await Wait(options).through(
                        workers.work(evaluate), lambda: workers.hindrance(None, "")
                    )
                    workload = replace(workload, snapshot=snapshot)
        except BadSamples as error:
            where = f"{workload.origin}: " if workload.origin else ""
            raise InputError(f'{where}workload "{workload.name}": {error}') from None
        except (JobError, InputError) as error:  # It costs only its own jobs.
            status = error.status if isinstance(error, JobError) else Status.BUILD_FAILED
            taken = workload.snapshot or Snapshot(folders.sources())
            return replace(workload, snapshot=replace(taken, failure=(status, str(error))))
        return workload

    return await asyncio.gather(*(read(replace(workload, snapshot=None)) for workload in workloads))


@contextlib.contextmanager
def _progress_file(workload: Workload, tell: Callable[[str, str], object] | None) -> Iterator[Path | None]:
    """Give a file for a fork to write its progress to, and pass on what it holds meanwhile."""
    if not (workload.samples and tell):
        yield None
        return

    async def watch(file: Path) -> None:
        while True:
            await asyncio.sleep(_PROGRESS_SECONDS)
            with contextlib.suppress(OSError):
                if text := file.read_text():
                    tell(workload.name, text)

    with draft_in(folders.cache()) as file:
        watching = asyncio.create_task(watch(file))
        try:
            yield file
        finally:
            watching.cancel()


async def for_resuming(workers: Workers, plan: Plan, done: Collection[int], run_id: str) -> Plan:
    """The rest of a run is built from the same sources as its start, or not at all."""
    lacking = await asyncio.to_thread(_lacking, [job for job in plan.jobs if job.number not in done])
    again = await read_sources(workers, lacking, plan.options, run_id)
    for before, now in zip(lacking, again, strict=True):
        if before.snapshot and not before.snapshot.failure and not _has_the_same_sources(before, now):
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
    return [each for each in workloads if not snapshots.is_present(each)]


def _has_the_same_sources(before: Workload, now: Workload) -> bool:
    first, second = before.snapshot, now.snapshot
    assert first and second
    if before.samples:
        return first.digest == second.digest and (
            not first.data or first.data.files == (now.data and now.data.files)
        )
    return (first.files, first.evaluation_digest) == (second.files, second.evaluation_digest)


async def _report_together(checks: Iterable[Awaitable[object]]) -> None:
    """Raise their `InputError`s as one. A file that is bad, or crashes its checker, is left to its own jobs.

    Only if every file is bad is there nothing to run.
    """
    outcomes = await asyncio.gather(*checks, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, BaseException) and not isinstance(outcome, InputError | JobError):
            raise outcome
    failures = [outcome for outcome in outcomes if isinstance(outcome, InputError)]
    if failures and (len(failures) == len(outcomes) or not all(isinstance(e, BadFile) for e in failures)):
        raise InputError("\n".join(map(str, failures)))
