"""MetaSchedule's builder and runner for one kernel, backed by the fleet.

Neither waits. The builder answers with the paths that the libraries will have, and the runner times each
once it is there, so building overlaps measuring. A failed build therefore shows as a failed run.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, replace
from pathlib import Path

import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from farm.core.artifact import EXPECTED, LIBRARY, Artifact
from farm.core.bundle import Bundle
from farm.core.errors import JobError, Status, TimedOut
from farm.measure.tasks import TimingTask
from farm.tuning import worker
from farm.tuning.limits import Pace
from farm.tuning.pool import NoDevicesLeft, Pool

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


@derived_object
class FleetBuilder(ms.builder.PyBuilder):
    def __init__(self, pool: Pool, default: Artifact, scratch: Path) -> None:
        self.builds: dict[Path, Future[Built]] = {}
        self._pool = pool
        self._default = default
        self._scratch = scratch

    def build(self, build_inputs: Sequence[ms.builder.BuilderInput]) -> list[ms.builder.BuilderResult]:
        funcs = [tvm.ir.save_json(each.mod["main"]) for each in build_inputs]
        results = []
        for first in range(0, len(funcs), LIBRARIES_PER_BUNDLE):
            folder = Path(tempfile.mkdtemp(dir=self._scratch))
            named = {f"{n}-{LIBRARY}": f for n, f in enumerate(funcs[first : first + LIBRARIES_PER_BUNDLE])}
            self.builds[folder] = self._pool.start(build_together(self._pool, self._default, named, folder))
            results += [ms.builder.BuilderResult(str(folder / library), None) for library in named]
        return results


@derived_object
class FleetRunner(ms.runner.PyRunner):
    """A failed trial's message starts with its status and a colon."""

    def __init__(self, pool: Pool, builder: FleetBuilder, pace: Pace) -> None:
        self._pool = pool
        self._builds = builder.builds
        self._pace = pace

    def run(self, runner_inputs: Sequence[ms.runner.RunnerInput]) -> list[ms.runner.RunnerFuture]:
        paths = [Path(each.artifact_path) for each in runner_inputs]
        builds = {folder: self._builds.pop(folder) for folder in {path.parent for path in paths}}
        # Builds and timings on one machine take turns, and each change of turn leaves cores idle.
        first = list(builds.values()) if _all_on_this_machine(self._pool) else []
        return [_Trial(self._pool.start(self._time(first, builds[p.parent], p.name))) for p in paths]

    async def _time(
        self, first: Sequence[Future[Built]], build: Future[Built], library: str
    ) -> tuple[float, ...]:
        for other in first:
            await asyncio.wrap_future(other)
        built = await asyncio.wrap_future(build)
        if library in built.failures:
            raise built.failures[library]
        async with self._pool.free_device() as device:
            self._pool.trials_by_device[device] += 1
            task, limit = TimingTask(batches=self._pace.batches, library=library), self._pace.limit_seconds
            try:
                process = (await self._pool.turn(device, built.artifact, task, limit)).measured.process
            except TimedOut:
                raise TimedOut(f"it hung, or was too slow to be worth more than {limit:g} s") from None
        assert process
        self._pace.best_seconds = min(self._pace.best_seconds, statistics.fmean(process.samples_seconds))
        return process.samples_seconds


@derived_object
class _Trial(ms.runner.PyRunnerFuture):
    def __init__(self, future: Future[tuple[float, ...]]) -> None:
        self._future = future

    def done(self) -> bool:
        return self._future.done()

    def result(self) -> ms.runner.RunnerResult:
        try:
            return ms.runner.RunnerResult(list(self._future.result()), None)
        except JobError as error:
            return ms.runner.RunnerResult(None, f"{error.status}: {error}")
        except (CancelledError, NoDevicesLeft):
            return ms.runner.RunnerResult(None, f"{Status.CANCELLED}: it was not run")


def _all_on_this_machine(pool: Pool) -> bool:
    with contextlib.suppress(OSError):
        here = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return all(facts.machine == here for facts in pool.devices.values())
    return False
