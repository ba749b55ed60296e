"""Searches the default CPU rules' own options: Winograd or not, the register tile, and the cache blocking.

One build of the whole model tries an option in every layer at once, and its profile tells which ones gained.
So each is judged on its real inputs, with its weights as far from the caches as they will be.
"""

from __future__ import annotations

import asyncio
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from farm.core.errors import BuildFailed
from farm.core.runs.artifact import BuildRequest
from farm.jobs.rotation import Side, rotate
from farm.jobs.session import DeviceSession
from farm.measure.tasks import KernelTime, ProfilingTask

Ranks = Mapping[str, int]

KINDS = {"algorithm": 2, "tile": 7, "blocking": 2}
"""In the order of the search, each with how many options it tries beside the rule's first."""
PROCESSES = 4
LEAST_GAIN = 0.03
_SITE = re.compile("at[0-9a-f]{6}x")


async def search(session: DeviceSession, default: BuildRequest, go_on: Callable[[str], bool]) -> Ranks:
    """`go_on` is told each kind before it is tried."""
    chosen: dict[str, int] = {}
    for kind, count in KINDS.items():
        if not go_on(kind):
            break
        requests = [replace(default, ranks={**chosen, kind: rank}) for rank in range(count + 1)]
        built = await asyncio.gather(*map(session.build, requests), return_exceptions=True)
        sides = {}
        for rank, each in enumerate(built):
            if not isinstance(each, BaseException):
                sides[rank] = Side(f"option {rank}", each, ProfilingTask)
            elif not (rank and isinstance(each, BuildFailed)):
                raise each
        async for side in rotate(session, list(sides.values())):
            side.done |= side.rounds >= PROCESSES
        profiles = {
            rank: [o.measured.kernels for o in side.outcomes.values()]
            for rank, side in sides.items()
            if not side.error
        }
        chosen |= {f"{kind} {site}": rank for site, rank in winners(profiles).items()}
    return chosen


def winners(profiles: Mapping[int, Sequence[Sequence[KernelTime]]]) -> dict[str, int]:
    """By site, where another rank than 0 is clearly faster. Noise only adds, so the best process counts."""
    times = {rank: [_by_site(process) for process in processes] for rank, processes in profiles.items()}
    found = {}
    for site in list(times[0][0]) if 0 in times else ():
        best = {rank: min(each[site] or math.inf for each in processes) for rank, processes in times.items()}
        if best[rank := min(best, key=best.__getitem__)] < best[0] * (1 - LEAST_GAIN):
            found[site] = rank
    return found


def _by_site(kernels: Sequence[KernelTime]) -> defaultdict[str, float]:
    totals: defaultdict[str, float] = defaultdict(float)
    for each in kernels:
        if site := _SITE.search(each.kernel.name):
            totals[site[0]] += each.seconds * each.kernel.calls
    return totals
