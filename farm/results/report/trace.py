"""Profiles as a trace in Chrome's JSON format, which Perfetto opens."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from farm.core.runs.layer_times import TracedCall


def trace_text(tracks: Mapping[str, Sequence[TracedCall]]) -> str:
    """Give each title a track, on which a layer's slice holds those of its kernels."""
    events = [
        {"pid": number, "tid": number, **event}
        for number, (title, calls) in enumerate(tracks.items(), 1)
        for event in _track(title, calls)
    ]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})


def _track(title: str, calls: Sequence[TracedCall]) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "name": "process_name", "args": {"name": title}}
    # Perfetto drops a slice that overlaps the end of another, as rounding can make one do. It is exact in
    # eighths of a microsecond, which are whole nanoseconds too.
    end = 0.0
    for layer, group in itertools.groupby(calls, lambda call: call.layer):
        slices = []
        for call in group:
            start = max(round(call.start_seconds * 8e6) / 8, end)
            end = max(round((call.start_seconds + call.seconds) * 8e6) / 8, start + 1 / 8)
            slices.append(_slice(call.kernel, "kernel", start, end))
        yield from (_slice(layer, "layer", slices[0]["ts"], end), *slices)


def _slice(name: str, kind: str, start: float, end: float) -> dict[str, Any]:
    return {"ph": "X", "name": name, "cat": kind, "ts": start, "dur": end - start}
