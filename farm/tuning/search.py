"""MetaSchedule's search for one kernel: proposes candidates, and learns from their times."""

from __future__ import annotations

import logging
import os
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule import _ffi_api
from tvm.s_tir.meta_schedule.logging import get_logging_func
from tvm.s_tir.meta_schedule.tune_context import _normalize_mod

from farm.compiler.gpu import limits
from farm.core.lab.device import Backend
from farm.core.lab.platform import Facts

FAILED_SECONDS = 1e10
"""MetaSchedule's own mark for a trial that failed."""
RANDOM_TRIALS = 32
"""Until a kernel has had this many, the cost model knows too little to be worth asking."""
POPULATION = 64
GENERATIONS = 3
_MEASURED_SHARE = 0.2
_MOST_THREADS = 16
_ATTEMPTS = 4


def cost_model() -> ms.CostModel:
    return ms.cost_model.XGBModel(num_warmup_samples=1, early_stopping_rounds=10, num_tuning_cores=_threads())


def evolution(population: int = POPULATION) -> ms.SearchStrategy:
    """Smaller than TVM's, which is sized for trials that take seconds each."""
    return ms.search_strategy.EvolutionarySearch(
        population_size=population,
        init_measured_ratio=_MEASURED_SHARE,
        init_min_unmeasured=population // 4,
        genetic_num_iters=GENERATIONS,
    )


def target_for(facts: Facts) -> tvm.target.Target:
    """With the sizes that MetaSchedule's rules insist on."""
    platform = facts.platform
    if platform.backend is Backend.CPU:
        return tvm.target.Target({"num-cores": facts.threads or 1, **platform.target})
    most = limits.allowed(platform)
    sizes = {"max_threads_per_block": most.threads, "max_shared_memory_per_block": most.shared_bytes}
    return tvm.target.Target({**platform.target, **sizes})


def mean_seconds(record: ms.database.TuningRecord) -> float:
    return statistics.fmean(map(float, record.run_secs)) if record.run_secs else FAILED_SECONDS


class Search:
    def __init__(
        self,
        func: tirx.PrimFunc,
        target: tvm.target.Target,
        database: ms.Database,
        everything: Sequence[ms.database.TuningRecord],
    ) -> None:
        self.target = target
        self._mod = _normalize_mod(func)
        self._database = database
        self._workload = database.commit_workload(self._mod)
        self._records = [record for record in everything if record.workload.same_as(self._workload)]
        self._unlearned: list[tuple[ms.MeasureCandidate, ms.runner.RunnerResult]] = []
        self._seen: set[int] | None = None
        self.trials = len(self._records)
        self.best_seconds = min(
            (t for t in map(mean_seconds, self._records) if t < FAILED_SECONDS), default=None
        )

    def fastest(self, count: int) -> list[tuple[float, Any]]:
        """Times, and traces as JSON."""
        timed = [record for record in self._records if mean_seconds(record) < FAILED_SECONDS]
        return [(mean_seconds(r), r.as_json()[0]) for r in sorted(timed, key=mean_seconds)[:count]]

    def propose(
        self, count: int, model: ms.CostModel, check: Callable[[], None]
    ) -> list[ms.MeasureCandidate]:
        """None that any search has tried. `check` is called all along, and raises to give up."""
        if self._seen is None:
            self._seen = self._recall(check)
        found: list[ms.MeasureCandidate] = []
        guided = self.trials >= RANDOM_TRIALS and self.best_seconds is not None
        for _ in range(_ATTEMPTS):
            wanted = count - len(found)
            for candidate in self._evolve(wanted, model, check) if guided else self._sample(wanted, check):
                shape = tvm_ffi.structural_hash(candidate.sch.mod)
                if len(found) < count and shape not in self._seen:
                    self._seen.add(shape)
                    found.append(candidate)
            if len(found) == count:
                break
            guided = False
        return found

    def learn(self, candidate: ms.MeasureCandidate, samples: Sequence[float] | None) -> None:
        """The record is on disk when this returns. A trial that failed has no samples."""
        seconds = list(samples or [FAILED_SECONDS])
        record = ms.database.TuningRecord(
            candidate.sch.trace, self._workload, seconds, self.target, candidate.args_info
        )
        self._database.commit_tuning_record(record)
        self._records.append(record)
        self._unlearned.append((candidate, ms.runner.RunnerResult(seconds, None)))
        self.trials += 1
        if samples:
            self.best_seconds = min(self.best_seconds or FAILED_SECONDS, mean_seconds(record))

    def _recall(self, check: Callable[[], None]) -> set[int]:
        for record in self._records:
            check()
            result = ms.runner.RunnerResult([mean_seconds(record)], None)
            self._unlearned.append((record.as_measure_candidate(), result))
        return {tvm_ffi.structural_hash(candidate.sch.mod) for candidate, _ in self._unlearned}

    def _sample(self, count: int, check: Callable[[], None]) -> list[ms.MeasureCandidate]:
        context = self._context(ms.search_strategy.ReplayTrace(), check)
        context.pre_tuning(count, count)
        return list(context.generate_measure_candidates() or ())

    def _evolve(
        self, count: int, model: ms.CostModel, check: Callable[[], None]
    ) -> list[ms.MeasureCandidate]:
        population = max(POPULATION, 2 * count)
        context = self._context(evolution(population), check)
        if self._unlearned:
            model.update(context, *map(list, zip(*self._unlearned, strict=True)))
            self._unlearned.clear()
        # It breeds from the best records, and offers those again too.
        count += round(population * _MEASURED_SHARE)
        context.pre_tuning(count, count, database=self._database, cost_model=model)
        return list(context.generate_measure_candidates() or ())

    def _context(self, strategy: ms.SearchStrategy, check: Callable[[], None]) -> ms.TuneContext:
        kind = "llvm" if self.target.kind.name == "llvm" else "cuda"
        space = ms.space_generator.PostOrderApply(
            sch_rules=kind, postprocs=[_Checkpoint(check), *ms.Postproc.create(kind)], mutator_probs=kind
        )
        # TuneContext's constructor spends 20 s importing tensor intrinsics, which these rules do not use.
        random_seed, logger = -1, get_logging_func(logging.getLogger(ms.__name__))
        context = _ffi_api.TuneContext(
            self._mod, self.target, space, strategy, "main", _threads(), random_seed, logger
        )
        _ffi_api.TuneContextInitialize(context)
        return context


@derived_object
class _Checkpoint(ms.postproc.PyPostproc):
    """Runs for each schedule that is considered: the only way to stop a search, which is one native call."""

    def __init__(self, check: Callable[[], None]) -> None:
        self._check = check

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        self._check()

    def apply(self, sch: s_tir.Schedule) -> bool:
        self._check()
        return True

    def clone(self) -> _Checkpoint:
        return _Checkpoint(self._check)


def _threads() -> int:
    return min(len(os.sched_getaffinity(0)), _MOST_THREADS)
