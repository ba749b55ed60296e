"""Reads what the agent's stopwatch and onnxruntime's profiler found inside a running model."""

from __future__ import annotations

import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from farm.core.runs.layer_times import SiteTime, Span

_NODE = "_kernel_time"


@dataclass(frozen=True)
class Reading:
    whole_seconds: float
    sites: tuple[SiteTime, ...]
    spans: tuple[Span, ...]


def of_agent(text: str, wholes: Sequence[float], entry: str) -> Reading:
    """Return the means over the calls that took the `wholes`."""
    rows = [line.split("\t") for line in text.splitlines()]
    found = [row[1:] for row in rows if row[0] == "site"]
    earlier, ordinals = Counter[tuple[str, str]](), {}
    for function, place, callee, *_ in sorted(found, key=lambda row: int(row[1])):
        ordinals[function, place, callee] = earlier[function, callee]
        earlier[function, callee] += 1
    sites = tuple(
        SiteTime(
            function or entry,
            callee,
            ordinals[function, place, callee],
            int(calls) / len(wholes),
            float(seconds) / len(wholes),
        )
        for function, place, callee, calls, seconds in found
    )
    spans = tuple(Span(int(row[1]), float(row[2]), float(row[3])) for row in rows if row[0] == "span")
    return Reading(statistics.fmean(wholes), sites, spans)


def of_onnxruntime(text: bytes, calls: int) -> list[Reading]:
    """Return each of the last `calls`. A loop's or a branch's time leaves out that of the nodes in it."""
    events = json.loads(text.decode(errors="replace"), strict=False)
    nodes = [each for each in events if each["cat"] == "Node" and each["name"].endswith(_NODE)]
    places = {name: n for n, name in enumerate(dict.fromkeys(each["name"] for each in nodes))}
    readings = []
    for run in [each for each in events if each["name"] == "model_run"][-calls:]:
        seconds, counts = defaultdict[str, float](float), Counter[str]()
        spans, ended = [], list[tuple[int, int]]()
        for each in (each for each in nodes if run["ts"] <= each["ts"] < run["ts"] + run["dur"]):
            own, holds_nodes = each["dur"], each["args"]["op_name"] in ("If", "Loop", "Scan")
            while holds_nodes and ended and ended[-1][0] >= each["ts"]:  # Events are written as they end.
                own -= ended.pop()[1]
            ended.append((each["ts"], each["dur"]))
            seconds[each["name"]] += max(own, 0) / 1e6
            counts[each["name"]] += 1
            if not holds_nodes:
                spans.append(Span(places[each["name"]], (each["ts"] - run["ts"]) / 1e6, own / 1e6))
        sites = tuple(
            SiteTime("", name.removesuffix(_NODE), 0, counts[name], seconds[name]) for name in places
        )
        readings.append(Reading(run["dur"] / 1e6, sites, tuple(spans)))
    return readings


def typical(readings: Sequence[Reading]) -> Reading:
    """Return the lower quartile of each time, with the spans of the reading that had the whole's.

    A scheduler's interruptions come at even distances, so they can hit the same kernel in most readings.
    Each reading has the sites of the one before it, in the same order, and may have further ones.
    """

    def usual(place: int, site: SiteTime) -> SiteTime:
        own = [each.sites[place] if place < len(each.sites) else None for each in readings]
        calls = statistics.fmean(each.calls if each else 0.0 for each in own)
        singles = [each.seconds / each.calls for each in own if each and each.calls]
        return replace(site, calls=calls, seconds=calls * sorted(singles or [0.0])[len(singles) // 4])

    quick = sorted(readings, key=lambda each: each.whole_seconds)[len(readings) // 4]
    sites = tuple(usual(place, site) for place, site in enumerate(readings[-1].sites))
    return replace(quick, sites=sites)
