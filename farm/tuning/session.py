"""Tunes one workload for one target: profile, search, confirm, and write down the choices."""

from __future__ import annotations

import asyncio
import contextlib
import math
import shutil
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import tvm
from tvm.s_tir import meta_schedule as ms

from farm.compiler import records
from farm.compiler.records import Choices
from farm.core.errors import FarmError, JobError, Status, Unreachable
from farm.core.lab.device import Backend
from farm.core.runs.artifact import BuildRequest
from farm.core.runs.model_file import ModelFile
from farm.core.runs.variant import Variant
from farm.core.runs.workload import Network, Schedule, Workload
from farm.core.system import folders
from farm.jobs.session import Deployment
from farm.measure.tasks import TimingTask
from farm.tuning import confirm, database, rule_options, search, worker
from farm.tuning.kernel import UNCONFIRMED, TunedKernel
from farm.tuning.outcome import RecordComparison, Tuning, TuningProgress
from farm.tuning.pool import Pool

ROUND = 16
"""Trials of one kernel between two looks at the results."""
ROUND_PER_DEVICE = 4
LEAST_SECONDS = 1.0
"""Of a budget that the options have used up, so that one round of trials still starts."""
FEWEST_FOR_OPTIONS = 16
"""With fewer trials, a search leaves the rules' own options as they are."""


@dataclass(frozen=True)
class Effort:
    trials: int
    seconds: float | None = None
    batches: tuple[int, int] | None = None


class TuningSession:
    """`run` blocks. `progress` and `outcome` may be called from another thread meanwhile."""

    def __init__(self, pool: Pool, workload: Workload, effort: Effort) -> None:
        self._pool = pool
        self._workload = workload
        self._effort = effort
        self._devices = tuple(session.name for session in pool.all_sessions)
        self._request = BuildRequest(
            workload, Variant(Schedule.TUNED), pool.platform, records=folders.records()
        )
        self._folder = folders.records() / records.target_name(pool.platform)
        self._scratch = self._folder / "scratch"
        self._kernels: list[TunedKernel] = []
        self._current: TunedKernel | None = None
        self._activity = "timing the default rule"
        self._endings: Counter[Status] = Counter()
        self._first_failures: dict[str, str] = {}
        self._earlier = 0
        self._whole: RecordComparison | None = None
        self._ranks: Mapping[str, int] = {}
        self._options: RecordComparison | None = None
        self._started = time.monotonic()
        self._searching_since: float | None = None

    def run(self) -> None:
        with database.opened(self._folder) as opened:
            shutil.rmtree(self._scratch, ignore_errors=True)
            self._scratch.mkdir()
            try:
                self._search_options()
                if budget := self._effort.seconds:
                    left = max(budget - (time.monotonic() - self._started), min(budget, LEAST_SECONDS))
                    self._effort = replace(self._effort, seconds=left)
                self._start(opened)
                self._search()
                self._confirm()
            finally:
                shutil.rmtree(self._scratch, ignore_errors=True)

    def progress(self) -> TuningProgress:
        endings, since, left = self._endings.copy(), self._searching_since, None
        done = endings.total()
        if since and done:
            spent = time.monotonic() - since
            left = spent / done * (self._effort.trials - done)
            left = min(left, max(0.0, self._effort.seconds - spent)) if self._effort.seconds else left
        current = self._current
        failed, kernel = done - endings[Status.OK], current.describe() if current else None
        return TuningProgress(
            self._workload.name, self._activity, done, self._effort.trials, failed, kernel, left
        )

    def outcome(self, error: str | None = None) -> Tuning:
        endings = self._endings.copy()
        return Tuning(
            self._workload.name,
            self._devices,
            self._pool.platform.target,
            self._folder,
            endings.total(),
            self._earlier,
            dict(+self._pool.trials_by_device),
            {str(status): count for status, count in endings.most_common() if status is not Status.OK},
            dict(self._first_failures),
            tuple(kernel.describe() for kernel in self._kernels),
            self._whole,
            time.monotonic() - self._started,
            (
                *self._pool.losses,
                *(f"{k.source.name} has no untried schedule left" for k in self._kernels if k.exhausted),
            ),
            error,
            len(self._ranks),
            self._options,
        )

    def _search_options(self) -> None:
        """What wins is kept only if the whole model is then faster than with what it had before."""
        pool, workload = self._pool, self._workload
        with contextlib.suppress(JobError):  # They are damaged, and are made again.
            self._ranks = records.ranks(self._request)
        is_model = isinstance(workload.definition, Network | ModelFile)
        if (
            not is_model
            or pool.platform.backend is not Backend.CPU
            or self._effort.trials < FEWEST_FOR_OPTIONS
        ):
            return

        def go_on(kind: str) -> bool:
            self._activity = f"trying the rules' other options for the {kind}"
            return time.monotonic() - self._started < (self._effort.seconds or math.inf)

        default = BuildRequest(workload, Variant(), pool.platform)
        if found := pool.wait(rule_options.search(pool.sessions[0], default, go_on)):
            self._activity = "confirming the options"
            before, after = (self._build(replace(default, ranks=ranks)) for ranks in (self._ranks, found))
            seconds = pool.wait(pool.sessions[0].measure(before, TimingTask())).measured.call_seconds
            self._options = pool.wait(
                confirm.compare(pool, before, after, seconds, pairs=confirm.MODEL_PAIRS)
            )
            self._ranks = found if confirm.is_faster(self._options) else self._ranks
        earlier: Choices = {}
        with contextlib.suppress(JobError):  # There are none yet.
            earlier = records.read(self._request)
        self._write(folders.records(), earlier)
        self._activity = "timing the default rule"

    def _start(self, opened: ms.Database) -> None:
        pool = self._pool
        sources = pool.wait(pool.work(worker.sources, self._workload, pool.platform, self._ranks))
        if not sources:
            raise FarmError("it has no kernels to schedule")
        target, everything = search.target_for(pool.facts), list(opened.get_all_tuning_records())
        chosen: Choices = {}
        with contextlib.suppress(JobError):  # There are none yet, or they are damaged and are made again.
            chosen = records.read(self._request)
        kernels = []
        for source in sources:
            its_search = search.Search(tvm.ir.load_json(source.unscheduled), target, opened, everything)
            kernels.append(TunedKernel(pool, source, its_search, self._scratch))
            if (earlier := chosen.get(source.digest)) and earlier.default == source.default_digest:
                kernels[-1].choice = earlier
        self._earlier = sum(kernel.search.trials for kernel in kernels)
        pool.wait(self._time_defaults(kernels))
        self._kernels = sorted(kernels, key=lambda kernel: -kernel.seconds)

    async def _time_defaults(self, kernels: Sequence[TunedKernel]) -> None:
        defaults = await asyncio.gather(*(kernel.build_default() for kernel in kernels))
        built = zip(kernels, defaults, strict=True)
        await asyncio.gather(
            *(k.time_default(default, self._effort.batches) for k, default in built if default)
        )

    def _search(self) -> None:
        model = search.cost_model()
        self._activity, self._searching_since = "searching", time.monotonic()
        while (left := self._effort.trials - self._endings.total()) > 0 and not self._out_of_time():
            open_kernels = [kernel for kernel in self._kernels if not (kernel.obstacle or kernel.exhausted)]
            if not open_kernels:
                break
            # Over the rounds, each kernel gets trials in proportion to its share of the time.
            kernel = self._current = max(
                open_kernels, key=lambda k: k.seconds / (k.search.trials + ROUND / 2)
            )
            count = min(left, max(ROUND, ROUND_PER_DEVICE * len(self._pool.sessions)))
            for status, message in kernel.try_candidates(count, model):
                if status is not Status.OK:
                    self._first_failures.setdefault(str(status), message)
                elif kernel.choice.trace is None and kernel.choice.reason != UNCONFIRMED:
                    kernel.keep_default(UNCONFIRMED)
                    self._write_choices()
                self._endings[status] += 1
        self._searching_since = None
        self._refuse_fruitless()

    def _out_of_time(self) -> bool:
        since, seconds = self._searching_since, self._effort.seconds
        return bool(since and seconds and time.monotonic() - since >= seconds)

    def _refuse_fruitless(self) -> None:
        if self._endings and not self._endings[Status.OK]:
            causes = [f"{n} {s} ({self._first_failures[s]})" for s, n in self._endings.most_common()]
            raise FarmError(f"every trial failed: {'; '.join(causes)}")
        if any(kernel.search.best_seconds for kernel in self._kernels):
            return
        if not self._effort.trials:
            raise FarmError("there are no records to confirm; give --trials a number above 0")
        why = [f"{k.source.name}: {k.obstacle or 'no valid schedule is left to try'}" for k in self._kernels]
        raise FarmError(f"none of its kernels can be tuned ({'; '.join(why[:3])})")

    def _confirm(self) -> None:
        self._activity = "confirming against the default rule"
        choices = {}
        for kernel in self._kernels:
            self._current = kernel
            choices[kernel.source.digest] = kernel.choose()
        self._current = None
        any_won = any(choice.trace is not None for choice in choices.values())
        objection = self._check_whole(choices) if any_won else None
        for kernel in self._kernels:
            kernel.choice = choices[kernel.source.digest]
            if objection and kernel.choice.trace is not None:
                kernel.keep_default(objection)
        self._write_choices()

    def _check_whole(self, choices: Choices) -> str | None:
        """A kernel alone finds its weights in the caches and has random inputs, so its win may not last."""
        self._activity = "checking the whole workload"
        self._write(self._scratch, choices)
        default = self._build(BuildRequest(self._workload, Variant(), self._pool.platform, ranks=self._ranks))
        seconds = sum(kernel.seconds for kernel in self._kernels)
        try:
            tuned = self._build(replace(self._request, records=self._scratch))
            self._whole = self._pool.wait(confirm.compare(self._pool, default, tuned, seconds))
        except Unreachable:
            raise
        except JobError as error:
            return f"with its records the whole workload ended as {error.status}"
        return None if self._whole.ratio < 1 else "its record did not speed up the whole workload"

    def _build(self, request: BuildRequest) -> Deployment:
        return self._pool.wait(self._pool.all_sessions[0].build(request))

    def _write_choices(self) -> None:
        self._write(folders.records(), {kernel.source.digest: kernel.choice for kernel in self._kernels})

    def _write(self, root: Path, choices: Choices) -> None:
        records.write_ranks(records.ranks_file(root, self._workload, self._pool.platform), self._ranks)
        records.write(records.choices_file(root, self._workload, self._pool.platform), choices)
