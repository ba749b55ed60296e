"""What a report tells beyond the run's own results."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, replace

from farm.core.runs.result import Result, Run
from farm.core.wording import ABSENT, duration, moment, percent, with_parameters
from farm.results.analysis.comparison import Comparison, compare, compare_kept, compare_variants
from farm.results.analysis.conditions import conditions
from farm.results.analysis.series import Series
from farm.results.layout import Table, job_title, layers_table, variant_text
from farm.results.storage.store import Store

HISTORY_POINTS = 30
PROFILE_ROWS = 15


@dataclass(frozen=True)
class Matrix:
    columns: list[tuple[str, str]]
    """Each a workload, with its parameters, and a variant."""
    rows: dict[str, list[Result | None]]
    """By device."""
    titles: dict[str, str]
    """Each variant in words."""


def matrix(run: Run) -> Matrix:
    cells = {(r.device, with_parameters(r.workload, r.parameters), r.variant): r for r in run.results}
    columns = list(dict.fromkeys(key[1:] for key in cells))
    devices = dict.fromkeys(result.device for result in run.results)
    rows = {device: [cells.get((device, *key)) for key in columns] for device in devices}
    # A column's devices differ in their threads. Variants that differ only in theirs keep their names.
    texts = {r.variant: variant_text(replace(r, threads=None)) for r in run.results}
    alike = Counter(texts.values())
    return Matrix(columns, rows, {name: name if alike[text] > 1 else text for name, text in texts.items()})


def histories(store: Store, run: Run) -> dict[int, Series]:
    """By job: the series that leads up to its result."""
    return {
        result.job: series
        for result in run.results
        for series in store.history(
            result.workload,
            result.device,
            result.variant,
            HISTORY_POINTS,
            result.finished_at or math.inf,
            result.parameters,
        )
    }


def usual_comparisons(store: Store, run: Run, past: dict[int, Series]) -> list[Comparison]:
    """The run's variants with each other, and the run with the one that last timed most of its jobs."""
    if run.against:
        return [compare_kept(run)]
    found = []
    variants = list(dict.fromkeys(result.variant for result in run.results))
    if len(variants) > 1:
        found.append(compare_variants(run, variants[0]))
    previous: Counter[str] = Counter()
    for series in past.values():
        previous.update([p.run for p in series.points if p.median_seconds and p.run != run.id][-1:])
    if previous:
        found.append(compare(store.run(previous.most_common(1)[0][0]), run, store))
    return found


def profiles(store: Store, run: Run) -> list[tuple[str, Table, tuple[str, ...]]]:
    """A headline, a table and any warnings, for the costliest layers and kernels of each profiled job."""
    found: list[tuple[str, Table, tuple[str, ...]]] = []
    for result in run.results:
        if result.artifact and (profile := store.profile_of(result)):
            total = sum(kernel.calls * seconds for kernel, seconds in profile.kernels)
            rows = [
                (
                    kernel.name,
                    str(kernel.calls),
                    duration(kernel.calls * seconds),
                    percent(kernel.calls * seconds / total),
                    kernel.rule,
                )
                for kernel, seconds in profile.kernels[:PROFILE_ROWS]
            ]
            headline = f"Profile of {job_title(result)}, taken {moment(profile.taken_at)}"
            if any(layer.nodes for layer in profile.layers):
                headers, by_layer = layers_table(profile.layers)
                found.append((f"{headline}, by layer", Table(headers, by_layer[:PROFILE_ROWS]), ()))
            found.append(
                (headline, Table(("kernel", "calls", "time", "share", "rule"), rows), profile.warnings)
            )
    return found


def conditions_table(run: Run) -> Table:
    """A row for each device, or several if its jobs ran in different conditions."""
    shown = ("model", "target", "threads", "cores", "governor", "tvm_build")
    rows = []
    for result in run.results:
        if result.processes:
            known = conditions(result)
            parts = (
                f"{name[len('target.') :]}={known[name]}" for name in known if name.startswith("target.")
            )
            known["target"] = " ".join(parts)
            known["tvm_build"] = result.tvm_build or f"{result.engine} {result.engine_version}"
            rows.append((result.device, *(known.get(name) or ABSENT for name in shown)))
    return Table(("device", *shown[:-1], "TVM build or engine"), list(dict.fromkeys(rows)))
