"""Totals and each series' latest figures, updated with every result so that reading them is cheap."""

from __future__ import annotations

import json
import math
import sqlite3
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from farm.core.errors import Status
from farm.core.result import Result
from farm.results.conditions import marks
from farm.results.documents import mapping, storable

SeriesKey = tuple[str, str, str, str]
"""Workload, device, schedule and parameters."""

BUILD_BUCKETS = (0.1, 0.5, 1.0, 2.5, 5.0, 15.0, 30.0, 60.0, 120.0, 300.0, 900.0, math.inf)
SCRATCH_FAILURE_SECONDS = 86400.0
"""How long a failure counts if its run has no label. Nobody may ever run that workload again."""
_ONE_SERIES = "WHERE workload = ? AND device = ? AND schedule = ? AND parameters = ?"


@dataclass(frozen=True)
class Latest:
    device: str
    workload: str
    schedule: str
    failing: bool
    latency_seconds: float | None
    """Of the last good result, unless a wrong result has come since."""
    succeeded_at: float | None
    marks: tuple[str, ...]
    build_seconds: Mapping[str, float]
    parameters: Mapping[str, str] = field(default_factory=dict)
    footprint: Mapping[str, float] = field(default_factory=dict)
    """Of the result that its latency is from."""


@dataclass(frozen=True)
class Counters:
    series: tuple[Latest, ...]
    jobs: Mapping[tuple[str, str], int]
    """By device and status. Results that a resume has dropped still count."""
    builds: Mapping[float, int]
    """By the upper bound of their bucket; not cumulative."""
    build_seconds: float


def series_key(result: Result) -> SeriesKey:
    return (
        storable(result.workload),
        storable(result.device),
        storable(result.schedule),
        parameters_column(result.parameters),
    )


def parameters_column(parameters: Mapping[str, str]) -> str:
    return json.dumps(dict(parameters), sort_keys=True)


def count(db: sqlite3.Connection, result: Result, finished_at: float) -> None:
    db.execute(
        """INSERT INTO job_counts VALUES (?, ?, 1)
        ON CONFLICT (device, status) DO UPDATE SET count = count + 1""",
        (storable(result.device), result.status),
    )
    if result.build_seconds and not result.build_cached:
        seconds = sum(result.build_seconds.values())
        db.execute(
            """INSERT INTO build_counts VALUES (?, 1, ?)
            ON CONFLICT (bound) DO UPDATE SET count = count + 1, seconds = seconds + excluded.seconds""",
            (next(bound for bound in BUILD_BUCKETS if seconds <= bound), seconds),
        )
    if not result.is_kept:  # Its timing is of an earlier run's code.
        stages = json.dumps(dict(result.build_seconds)) if result.build_seconds else None
        latest = (result.status, finished_at, result.median_seconds, " ".join(marks(result)), stages)
        update_series(db, series_key(result), *latest)
        db.execute(
            f"UPDATE series SET footprint = ? {_ONE_SERIES} AND succeeded_at = ?",
            (json.dumps(result.footprint), *series_key(result), finished_at),
        )


def update_series(
    db: sqlite3.Connection,
    key: SeriesKey,
    status: str,
    finished_at: float,
    median_seconds: float | None,
    its_marks: str,
    stages: str | None,
) -> None:
    if status == Status.CANCELLED:
        return
    newest = db.execute(
        """INSERT INTO series (workload, device, schedule, parameters, status, finished_at)
        VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (workload, device, schedule, parameters) DO UPDATE
        SET status = excluded.status, finished_at = excluded.finished_at
        WHERE excluded.finished_at >= finished_at""",
        (*key, status, finished_at),
    ).rowcount
    if not newest:
        return
    if status == Status.OK:
        db.execute(
            f"UPDATE series SET latency_seconds = ?, succeeded_at = ?, marks = ? {_ONE_SERIES}",
            (median_seconds, finished_at, its_marks, *key),
        )
    elif status == Status.WRONG_RESULT:
        db.execute(f"UPDATE series SET latency_seconds = NULL, marks = '' {_ONE_SERIES}", key)
    if stages:
        db.execute(f"UPDATE series SET build_seconds = ? {_ONE_SERIES}", (stages, *key))


def read(db: sqlite3.Connection) -> Counters:
    rows = db.execute(
        """SELECT device, workload, schedule,
            status != 'ok' AND (finished_at > ? OR EXISTS (
                SELECT 1 FROM results r JOIN runs ON id = run WHERE label IS NOT NULL
                AND (r.workload, r.device, r.schedule, r.parameters, r.finished_at)
                = (s.workload, s.device, s.schedule, s.parameters, s.finished_at))),
            latency_seconds, succeeded_at, marks, build_seconds, parameters, footprint
        FROM series s""",
        (time.time() - SCRATCH_FAILURE_SECONDS,),
    )
    series = tuple(
        Latest(
            device,
            workload,
            schedule,
            bool(failing),
            latency,
            at,
            tuple(names.split()),
            mapping(stages, (float, int)),
            mapping(parameters, str),
            {} if latency is None else mapping(costs, (float, int)),
        )
        for device, workload, schedule, failing, latency, at, names, stages, parameters, costs in rows
    )
    jobs = {(device, status): total for device, status, total in db.execute("SELECT * FROM job_counts")}
    builds = db.execute("SELECT bound, count, seconds FROM build_counts").fetchall()
    return Counters(series, jobs, {row[0]: row[1] for row in builds}, sum(row[2] for row in builds))
