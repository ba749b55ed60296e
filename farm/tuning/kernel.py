"""One kernel of the workload being tuned: its trials, and the record that it ends up with."""

from __future__ import annotations

import math
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import tvm
from tvm.s_tir import meta_schedule as ms

from farm.compiler import records
from farm.compiler.records import Choice
from farm.compiler.stages import sentence
from farm.core.artifact import LIBRARY, Artifact
from farm.core.errors import JobError, Status, Unreachable
from farm.core.locks import compiling
from farm.jobs.workers import refuse_oversized
from farm.measure.tasks import TimingTask
from farm.tuning import confirm, trials, worker
from farm.tuning.limits import Pace
from farm.tuning.outcome import KernelTuning, RecordComparison
from farm.tuning.pool import Pool
from farm.tuning.search import Search

NOTHING_FASTER = "tuning found nothing faster"
UNCONFIRMED = "its records are not confirmed yet"
CONTENDERS = 3
_CONTENDING = 1.1  # A trial is one noisy measurement, so one that looks a little slower may still win.
_FIRST_BATCHES = (1, 7)
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Baseline:
    """The kernel alone under the default rule."""

    artifact: Artifact
    seconds: float
    pace: Pace


class TunedKernel:
    def __init__(self, pool: Pool, source: worker.KernelSource, search: Search, scratch: Path) -> None:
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
            refuse_oversized(default, self._pool.facts)
            turn = await self._pool.turn_anywhere(default, TimingTask(batches=_FIRST_BATCHES))
        except Unreachable:
            raise
        except JobError as error:
            self.obstacle = f"alone under the default rule it ends as {error.status}: {error}"
            return
        seconds = turn.measured.call_seconds
        best = min(seconds, self.search.best_seconds or seconds)
        overhead = max(0.0, turn.seconds - math.prod(_FIRST_BATCHES) * seconds)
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
        builder = trials.FleetBuilder(self._pool, default, folder)
        target = self.search.target
        built = builder.build([ms.builder.BuilderInput(each.sch.mod, target) for each in candidates])
        running = trials.FleetRunner(self._pool, builder, pace).run(
            [
                ms.runner.RunnerInput(result.artifact_path, target.kind.name, candidate.args_info)
                for result, candidate in zip(built, candidates, strict=True)
            ]
        )
        for index in _as_done(running):
            result = running[index].result()
            status, _, message = str(result.error_msg or Status.OK).partition(": ")
            if status not in (Status.CANCELLED, Status.UNREACHABLE):  # They say nothing about the candidate.
                self.search.learn(candidates[index], result)
            if status != Status.CANCELLED:
                yield Status(status), message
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
            Choice(self.choice.default, trace)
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
                both = confirm.compare(pool, built.artifact, built.artifact, baseline.seconds, library)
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


def _as_done(running: Sequence[ms.runner.RunnerFuture]) -> Iterator[int]:
    waiting = set(range(len(running)))
    while waiting:
        time.sleep(_POLL_SECONDS)
        done = [index for index in sorted(waiting) if running[index].done()]
        waiting.difference_update(done)
        yield from done
