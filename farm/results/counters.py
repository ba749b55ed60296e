"""Totals and each series' latest figures, updated with every result so that reading them is cheap."""

from __future__ import annotations

import json
import math
import sqlite3
from collections.abc import Mapping
from dataclasses import dataclass

from farm.core.errors import Status
from farm.core.result import Result
from farm.results.conditions import marks
from farm.results.documents import mapping, storable

BUILD_BUCKETS = (0.1, 0.5, 1.0, 2.5, 5.0, 15.0, 30.0, 60.0, 120.0, 300.0, 900.0, math.inf)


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


@dataclass(frozen=True)
class Counters:
    series: tuple[Latest, ...]
    jobs: Mapping[tuple[str, str], int]
    """By device and status. Results that a resume has dropped still count."""
    builds: Mapping[float, int]
    """By the upper bound of their bucket; not cumulative."""
    build_seconds: float


def series_key(result: Result) -> tuple[str, str, str]:
    return storable(result.workload), storable(result.device), storable(result.schedule)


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
    if result.status is not Status.CANCELLED:
        _update_series(db, result, finished_at)


def _update_series(db: sqlite3.Connection, result: Result, finished_at: float) -> None:
    key = series_key(result)
    newest = db.execute(
        """INSERT INTO series (workload, device, schedule, status, finished_at) VALUES (?, ?, ?, ?, ?)
        ON CONFLICT (workload, device, schedule) DO UPDATE
        SET status = excluded.status, finished_at = excluded.finished_at
        WHERE excluded.finished_at >= finished_at""",
        (*key, result.status, finished_at),
    ).rowcount
    if not newest:
        return
    where = "WHERE workload = ? AND device = ? AND schedule = ?"
    if result.status is Status.OK:
        db.execute(
            f"UPDATE series SET latency_seconds = ?, succeeded_at = ?, marks = ? {where}",
            (result.median_seconds, finished_at, " ".join(marks(result)), *key),
        )
    elif result.status is Status.WRONG_RESULT:
        db.execute(f"UPDATE series SET latency_seconds = NULL, marks = '' {where}", key)
    if result.build_seconds:
        stages = json.dumps(dict(result.build_seconds))
        db.execute(f"UPDATE series SET build_seconds = ? {where}", (stages, *key))


def read(db: sqlite3.Connection) -> Counters:
    rows = db.execute(
        """SELECT device, workload, schedule, status, latency_seconds, succeeded_at, marks, build_seconds
        FROM series"""
    )
    series = tuple(
        Latest(
            device,
            workload,
            schedule,
            status != "ok",
            latency,
            at,
            tuple(names.split()),
            mapping(stages, (float, int)),
        )
        for device, workload, schedule, status, latency, at, names, stages in rows
    )
    jobs = {(device, status): total for device, status, total in db.execute("SELECT * FROM job_counts")}
    builds = db.execute("SELECT bound, count, seconds FROM build_counts").fetchall()
    return Counters(series, jobs, {row[0]: row[1] for row in builds}, sum(row[2] for row in builds))
