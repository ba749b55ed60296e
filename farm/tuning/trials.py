"""A round of trials of one kernel. Each is timed once it is built, so building overlaps measuring."""

from __future__ import annotations

import asyncio
import contextlib
import os
import statistics
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path

from farm.core.errors import JobError, TimedOut
from farm.core.runs.artifact import EXPECTED, LIBRARY, Artifact
from farm.core.runs.bundle import Bundle
from farm.measure.tasks import TimingTask
from farm.tuning import worker
from farm.tuning.limits import Pace
from farm.tuning.pool import Pool

BUILD_SECONDS = 30.0
LIBRARIES_PER_BUNDLE = 8
"""A device is sent the kernel's inputs once for this many trials."""


@dataclass(frozen=True)
class Built:
    artifact: Artifact
    failures: Mapping[str, JobError]
    """By library."""


async def build_together(pool: Pool, default: Artifact, funcs: Mapping[str, str], folder: Path) -> Built:
    """The default rule's artifact again in `folder`, with one more library for each function."""
    failures = {}

    async def build(library: str) -> None:
        try:
            await pool.work(
                worker.compile_kernel, funcs[library], pool.platform, folder / library, seconds=BUILD_SECONDS
            )
        except JobError as error:
            failures[library] = error

    await asyncio.gather(*map(build, funcs))
    for name in (EXPECTED, *(file.name for file in default.bundle.files)):
        os.link(default.folder / name, folder / name)
    libraries = Bundle.of(folder / library for library in funcs if library not in failures)
    bundle = Bundle(default.bundle.files + libraries.files)
    return Built(replace(default, folder=folder, bundle=bundle), failures)


def start(
    pool: Pool, default: Artifact, funcs: Sequence[str], pace: Pace, scratch: Path
) -> list[Future[tuple[float, ...]]]:
    """For each function, its samples or the `JobError` of its build or its run."""
    builds: dict[str, Future[Built]] = {}
    for first in range(0, len(funcs), LIBRARIES_PER_BUNDLE):
        named = {f"{n}-{LIBRARY}": funcs[n] for n in range(len(funcs))[first : first + LIBRARIES_PER_BUNDLE]}
        build = pool.start(build_together(pool, default, named, Path(tempfile.mkdtemp(dir=scratch))))
        builds |= dict.fromkeys(named, build)
    # Builds and timings on one machine take turns, and each change of turn leaves cores idle.
    before = set(builds.values()) if _all_on_this_machine(pool) else set()
    return [pool.start(_time(pool, pace, before, build, library)) for library, build in builds.items()]


async def _time(
    pool: Pool, pace: Pace, before: Iterable[Future[Built]], build: Future[Built], library: str
) -> tuple[float, ...]:
    for other in before:
        await asyncio.wrap_future(other)
    built = await asyncio.wrap_future(build)
    if library in built.failures:
        raise built.failures[library]

    def plan() -> tuple[TimingTask, float]:
        return TimingTask(batches=pace.batches, library=library), pace.limit_seconds

    try:
        process = (await pool.measure(built.artifact, plan, trial=True)).measured.process
    except TimedOut:
        raise TimedOut(f"it hung, or was too slow to be worth more than {pace.limit_seconds:g} s") from None
    assert process
    pace.best_seconds = min(pace.best_seconds, statistics.fmean(process.samples_seconds))
    return process.samples_seconds


def _all_on_this_machine(pool: Pool) -> bool:
    with contextlib.suppress(OSError):
        here = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return all(session.facts.machine == here for session in pool.sessions)
    return False
