"""One kernel of the workload being tuned: its trials, and the record that it ends up with."""

from __future__ import annotations

import math
import queue
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import tvm
from tvm.s_tir import meta_schedule as ms

from farm.compiler import records
from farm.compiler.records import Choice
from farm.core.errors import JobError, Status, Unreachable
from farm.core.runs.artifact import LIBRARY, Artifact
from farm.core.runs.stages import sentence
from farm.core.system.locks import compiling
from farm.jobs.session import Deployment
from farm.measure.tasks import TimingTask
from farm.tuning import confirm, trials, worker
from farm.tuning.kernel_source import KernelSource
from farm.tuning.limits import Pace
from farm.tuning.outcome import KernelTuning, RecordComparison
from farm.tuning.pool import NoDevicesLeft, Pool
from farm.tuning.search import Search

NOTHING_FASTER = "tuning found nothing faster"
UNCONFIRMED = "its records are not confirmed yet"
CONTENDERS = 3
_CONTENDING = 1.1  # A trial is one noisy measurement, so one that looks a little slower may still win.
_FIRST_BATCHES = (1, 7)

T = TypeVar("T")


@dataclass(frozen=True)
class Baseline:
    """The kernel alone under the default rule."""

    artifact: Artifact
    seconds: float
    pace: Pace


class TunedKernel:
    def __init__(self, pool: Pool, source: KernelSource, search: Search, scratch: Path) -> None:
        self.source = source
        self.search = search
        self.choice = Choice(source.default_digest, reason=records.NOT_TUNED)
        self.comparison: RecordComparison | None = None
        self.exhausted = False
        self.obstacle: str | None = None
        """Why it cannot be tuned."""
        self.baseline: Baseline | None = None
        self._pool = pool
        self._scratch = scratch

    @property
    def seconds(self) -> float:
        """Of all its calls, at the best time known."""
        return self.source.calls * self.baseline.pace.best_seconds if self.baseline else 0.0

    def describe(self) -> KernelTuning:
        return KernelTuning(
            self.source.name,
            self.source.calls,
            self.baseline.seconds if self.baseline else None,
            self.search.best_seconds,
            self.search.trials,
            self.choice.trace is not None,
            self.obstacle or self.choice.reason,
            self.comparison,
        )

    async def build_default(self) -> Artifact | None:
        pool = self._pool
        try:
            return await pool.work(
                worker.prepare, self.source, pool.platform, self._scratch / self.source.digest
            )
        except JobError as error:
            self.obstacle = str(error)
            return None

    async def time_default(self, default: Artifact, batches: tuple[int, int] | None) -> None:
        try:
            outcome = await self._pool.measure(default, lambda: (TimingTask(batches=_FIRST_BATCHES), None))
        except Unreachable:
            raise
        except JobError as error:
            self.obstacle = f"alone under the default rule it ends as {error.status}: {error}"
            return
        seconds = outcome.measured.call_seconds
        best = min(seconds, self.search.best_seconds or seconds)
        overhead = max(0.0, outcome.seconds - math.prod(_FIRST_BATCHES) * seconds)
        self.baseline = Baseline(default, seconds, Pace(best, overhead, self._pool.platform.backend, batches))

    def keep_default(self, reason: str) -> None:
        self.choice = Choice(self.choice.default, reason=reason)

    def try_candidates(self, count: int, model: ms.CostModel) -> Iterator[tuple[Status, str]]:
        """How each trial ended, once it is recorded."""
        assert self.baseline
        if not (candidates := self._propose(count, model)):
            return
        default, pace = self.baseline.artifact, self.baseline.pace
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        funcs = [tvm.ir.save_json(candidate.sch.mod["main"]) for candidate in candidates]
        running = dict(zip(trials.start(self._pool, default, funcs, pace, folder), candidates, strict=True))
        for trial in _as_done(running):
            try:
                self.search.learn(running[trial], trial.result())
                yield Status.OK, ""
            except (CancelledError, NoDevicesLeft):
                continue
            except JobError as error:
                if not isinstance(error, Unreachable):  # That says nothing about the candidate.
                    self.search.learn(running[trial], None)
                yield error.status, str(error)
        self._pool.pause()
        self._pool.require_devices()
        shutil.rmtree(folder)

    def choose(self) -> Choice:
        """The fastest record that beats the default rule beyond noise, if any does."""
        if self.baseline is None or self.search.best_seconds is None:
            return Choice(self.choice.default, reason=records.NOT_TUNED)
        fastest = self.search.fastest(CONTENDERS)
        traces = [trace for seconds, trace in fastest if seconds < _CONTENDING * self.baseline.seconds]
        if self.choice.trace is not None and self.choice.trace not in traces:
            traces.append(self.choice.trace)
        compared = self._compare(self.baseline, traces) if traces else []
        winners = [pair for pair in compared if confirm.is_faster(pair[0])]
        self.comparison, trace = min(winners or compared, key=lambda p: p[0].ratio, default=(None, None))
        return (
            Choice(self.choice.default, trace, edition=records.EDITION)
            if winners
            else Choice(self.choice.default, None, NOTHING_FASTER)
        )

    def _compare(self, baseline: Baseline, traces: Sequence[object]) -> list[tuple[RecordComparison, object]]:
        pool, default = self._pool, baseline.artifact
        func = tvm.ir.load_json(self.source.unscheduled)
        # Built from the trace's JSON, as `tuned` will build it.
        funcs = {f"{n}-{LIBRARY}": tvm.ir.save_json(records.replay(func, t)) for n, t in enumerate(traces)}
        built = pool.wait(
            trials.build_together(pool, default, funcs, Path(tempfile.mkdtemp(dir=self._scratch)))
        )
        compared = []
        for library, trace in zip(funcs, traces, strict=True):
            if library in built.failures:
                continue
            try:
                deployed = Deployment(built.artifact, hashed=True)
                both = confirm.compare(pool, deployed, deployed, baseline.seconds, library)
                compared.append((pool.wait(both), trace))
            except Unreachable:
                raise
            except JobError:
                continue  # Right as a trial and wrong now, as a race between threads can be.
        return compared

    def _propose(self, count: int, model: ms.CostModel) -> list[ms.MeasureCandidate]:
        # Searching takes every core, so it waits for timings on this machine as a build does.
        with compiling(self._pool.pause):
            try:
                candidates = self.search.propose(count, model, self._pool.pause)
            except Exception as error:  # TVM's rules raise all sorts on a kernel that they cannot handle.
                self._pool.pause()
                self.obstacle = f"MetaSchedule cannot schedule it: {sentence(error)}"
                return []
        self.exhausted = not candidates
        return candidates


def _as_done(trials: Iterable[Future[T]]) -> Iterator[Future[T]]:
    """`concurrent.futures.as_completed` never yields a future that was cancelled from outside an executor."""
    done: queue.SimpleQueue[Future[T]] = queue.SimpleQueue()
    waiting = list(trials)
    for trial in waiting:
        trial.add_done_callback(done.put)
    for _ in waiting:
        yield done.get()
