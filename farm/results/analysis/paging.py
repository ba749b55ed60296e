"""A comparison of two runs a page at a time, since reading a thousand results takes most of a second."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, replace

from farm.results.analysis.comparison import Comparison, compare
from farm.results.storage.store import Store


@dataclass(frozen=True)
class Page:
    comparison: Comparison
    """It has this page's jobs. Its intervals allow for the number of jobs on all pages."""
    jobs: int
    """This many are on all pages."""


def compare_page(store: Store, first: str, second: str, size: int, skip: int = 0) -> Page:
    """Jobs that a side failed come first, then the largest changes, and last the jobs of one side only."""
    earlier, later = store.run(first, jobs=()), store.run(second, jobs=())
    is_against = later.against == earlier.id
    runs = (later if is_against else earlier, later)
    sides = defaultdict[tuple[str, ...], dict[int, tuple[int, float | None]]](dict)
    for side, run in enumerate(runs):
        for job, device, workload, variant, seconds in store.medians(run.id):
            name, _, kept = variant.partition("@")
            if bool(kept) == (is_against and not side):
                sides[device, workload, name][side] = job, seconds

    def change(both: dict[int, tuple[int, float | None]]) -> float:
        if len(both) < 2:
            return -1.0
        before, after = both[0][1], both[1][1]
        return abs(math.log(after / before)) if before and after else math.inf

    changes = sorted(((change(both), both) for both in sides.values()), key=lambda each: -each[0])
    pairs = sum(0 in both if is_against else 0 <= each < math.inf for each, both in changes)
    if len(changes) <= size or changes[0][0] < 0:
        return Page(compare(store.run(earlier.id), store.run(later.id), store), min(len(changes), size))
    shown = [both for _, both in changes[skip : skip + size]]
    old, new = ([both[side][0] for both in shown if side in both] for side in (0, 1))
    # Some of a run's jobs cannot tell its gate's outcome.
    later = replace(store.run(later.id, old + new if is_against else new), regression_percent=None)
    earlier = earlier if is_against else store.run(earlier.id, old)
    return Page(compare(earlier, later, store, among=max(pairs, 1)), len(changes))
