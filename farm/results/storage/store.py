"""Runs and their results in one SQLite file, which several processes and threads may share."""

from __future__ import annotations

import functools
import json
import math
import re
import secrets
import sqlite3
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from farm.core.errors import FarmError, InputError, Status, suggestion
from farm.core.runs.job import Plan
from farm.core.runs.result import JobName, Result, Run, RunState
from farm.core.system import folders
from farm.results.analysis.conditions import conditions, marks
from farm.results.analysis.figures import timing
from farm.results.analysis.series import Point, Series
from farm.results.storage import counters, schema, whole_runs
from farm.results.storage.counters import Counters
from farm.results.storage.documents import Unreadable, decode, encode, mapping, storable, word
from farm.results.storage.profiles import StoredProfile, profile_key
from farm.results.storage.selection import RunFilter

_DAMAGED = "Restore it from a backup, or move it aside to start a new one."
_WRITABLE = "Make it and its folder writable, or set FARM_HOME to another folder."
_ADVICE = {
    sqlite3.SQLITE_FULL: "Free some space on that disk; `farm resume` then runs what is missing.",
    sqlite3.SQLITE_IOERR: "Check that the disk is not full or failing.",
    sqlite3.SQLITE_BUSY: "Another program holds it: end that one and try again.",
    sqlite3.SQLITE_READONLY: _WRITABLE,
    sqlite3.SQLITE_CANTOPEN: _WRITABLE,
}
TIME_COLUMNS = (
    *("run", "label", "commit", "finished_at", "device", "workload", "variant", "parameters", "status"),
    *("median_seconds", "low_seconds", "high_seconds", "marks", "artifact"),
)
_SERIES = "SELECT device, workload, variant, parameters, engine FROM series"
_EARLIER = re.compile(r"(.+)~([0-9]{1,9})")


class StoreBusy(FarmError):
    """Another program holds the file."""


@dataclass(frozen=True)
class RunSummary:
    id: str
    label: str | None
    state: RunState
    started_at: float
    finished_at: float | None
    jobs: int
    ok: int
    failed: int
    cancelled: int = 0
    """With `ok` and `failed`, the jobs that have a result."""
    regression_percent: float | None = None
    """The limit of its gate, if it had one."""
    gate: str | None = None
    """The outcome of that gate, once the run has ended."""
    commit: str | None = None
    workloads: tuple[str, ...] = ()
    """Those that have a result."""


@dataclass(frozen=True)
class LabelledJob:
    """The newest run of a label in which a job was good, or the newest in which it was not."""

    run: str
    name: JobName
    ok: bool
    against_other_label: bool


def new_run_id() -> str:
    # Random from the first character, so that a short prefix names a run.
    return secrets.token_hex(6)


def _sorted(json_array: str) -> tuple[str, ...]:
    return tuple(sorted(json.loads(json_array)))


class Store:
    def __init__(self, path: Path | None = None, *, busy_seconds: float = schema.BUSY_SECONDS) -> None:
        self.path = path or folders.store()
        self._lock = threading.Lock()
        with self._explained():
            self._db = schema.connect(self.path, busy_seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def create_run(self, plan: Plan, run_id: str) -> None:
        """Does nothing if the run exists."""
        label = plan.label and storable(plan.label)
        row = (run_id, label, RunState.RUNNING, time.time(), len(plan.jobs), encode(plan))
        gate = (plan.commit and storable(plan.commit), plan.against, plan.regression_percent)
        with self._transaction(write=True) as db:
            db.execute(
                """INSERT INTO runs (id, label, state, started_at, jobs, plan,
                    git_commit, against, regression_percent)
                VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO NOTHING""",
                (*row, *gate),
            )

    def replace_plan(self, run_id: str, plan: Plan) -> None:
        """A search adds jobs to its plan as it goes."""
        with self._transaction(write=True) as db:
            db.execute(
                "UPDATE runs SET jobs = ?, plan = ? WHERE id = ?", (len(plan.jobs), encode(plan), run_id)
            )

    def add_result(self, run_id: str, result: Result) -> None:
        """Does nothing if the job has a result."""
        finished_at = result.finished_at or time.time()
        timed = timing(result)
        row = (
            run_id,
            result.job,
            *counters.series_key(result),
            result.status,
            finished_at,
            timed and timed.median_seconds,
            *((timed and timed.interval_seconds) or (None, None)),
            " ".join(marks(result)),
            json.dumps(conditions(result)),
            encode(result),
            result.artifact,
            counters.measurements_column(result),
        )
        with self._transaction(write=True) as db:
            self._require(run_id)
            added = db.execute(
                """INSERT INTO results (run, job, workload, device, variant, parameters, status, finished_at,
                    median_seconds, low_seconds, high_seconds, marks, conditions, result, artifact,
                    measurements)
                VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
                ON CONFLICT (run, job) DO NOTHING""",
                row,
            ).rowcount
            if added:
                counters.count(db, result, finished_at)

    def set_state(self, run_id: str, state: RunState) -> None:
        with self._transaction(write=True):
            self._set_state(run_id, state)

    def reopen(self, run_id: str) -> None:
        """Make the run ready to resume, by dropping the results of the jobs that it did not finish."""
        with self._transaction(write=True) as db:
            self._set_state(run_id, RunState.RUNNING)
            rows = db.execute("SELECT result FROM results WHERE run = ?", (run_id,)).fetchall()
            again = [(run_id, found.job) for row in rows if (found := decode(Result, row[0])).is_unfinished]
            db.executemany("DELETE FROM results WHERE run = ? AND job = ?", again)

    def plan(self, run_id: str) -> Plan:
        with self._transaction() as db:
            self._require(run_id)
            return decode(Plan, db.execute("SELECT plan FROM runs WHERE id = ?", (run_id,)).fetchone()[0])

    def resolve(self, reference: str) -> str:
        """The id that an id, `latest`, a label (its newest run) or a unique id prefix stands for.

        `latest~N` and `LABEL~N` go N runs further back.
        """
        with self._transaction():
            return self._resolve(storable(reference))

    def run(self, reference: str, jobs: Sequence[int] | None = None) -> Run:
        """With `jobs`, the results of the others are left out."""
        with self._transaction() as db:
            return whole_runs.read(db, self._resolve(storable(reference)), jobs)

    def medians(self, run_id: str) -> list[tuple[int, str, str, str, float | None]]:
        """Return each result's job, device, workload and variant, and its time if it is `ok`."""
        query = """SELECT job, device, workload, variant, CASE WHEN status = 'ok' THEN median_seconds END
            FROM results WHERE run = ? ORDER BY job"""
        with self._transaction() as db:
            return db.execute(query, (run_id,)).fetchall()

    def runs(self, limit: int = 20, only: RunFilter | None = None, skip: int = 0) -> list[RunSummary]:
        """Return the newest first, after leaving out the `skip` newest."""
        only = only or RunFilter()
        (of_runs, first), (of_results, second) = only.of_runs(), only.of_results()
        having = f"id IN (SELECT run FROM results INDEXED BY results_by_run WHERE {of_results})"
        with self._transaction() as db:
            rows = db.execute(
                f"""SELECT id, label, state, started_at, finished_at, jobs,
                    (SELECT count(*) FROM results WHERE run = id AND status = 'ok'),
                    (SELECT count(*) FROM results WHERE run = id AND status NOT IN ('ok', 'cancelled')),
                    (SELECT count(*) FROM results WHERE run = id AND status = 'cancelled'),
                    regression_percent, gate, git_commit,
                    (SELECT json_group_array(DISTINCT workload) FROM results WHERE run = id)
                FROM runs INDEXED BY runs_in_order WHERE {of_runs} AND {having if second else "TRUE"}
                ORDER BY number DESC LIMIT ? OFFSET ?""",
                (*first, *second, limit, skip),
            )
            return [
                replace(RunSummary(id, label, word(RunState, state), *rest), workloads=_sorted(names))
                for id, label, state, *rest, names in rows
            ]

    def times(self, only: RunFilter) -> list[tuple[Any, ...]]:
        """A row of `TIME_COLUMNS` for each result, oldest first."""
        (of_runs, first), (of_results, second) = only.of_runs(), only.of_results()
        with self._transaction() as db:
            return db.execute(
                f"""SELECT run, label, git_commit, results.finished_at, device, workload, variant,
                    parameters, status, median_seconds, low_seconds, high_seconds, marks, artifact
                FROM runs JOIN results ON id = run WHERE {of_runs} AND {of_results} ORDER BY number, job""",
                (*first, *second),
            ).fetchall()

    def labelled_jobs(self, label: str | None = None) -> list[LabelledJob]:
        """Return those of one label, or of all labels, with the newest first."""
        with self._transaction() as db:
            rows = db.execute(
                """SELECT id, device, workload, variant, status = 'ok' AS ok, max(number) AS newest,
                    (SELECT label != runs.label FROM runs AS other WHERE other.id = runs.against)
                FROM runs JOIN results ON id = run
                WHERE label = coalesce(?, label) AND variant NOT LIKE '%@%'
                GROUP BY label, device, workload, variant, ok ORDER BY newest DESC""",
                (label,),
            )
            return [LabelledJob(row[0], row[1:4], bool(row[4]), bool(row[6])) for row in rows]

    def unnamed_runs(self, before: float) -> list[str]:
        """Return the runs that are older, except those that a label may stand for.

        Those are its newest finished run, any later one, and the newest in which each job was good.
        """
        with self._transaction():
            old = self._ids(
                """WHERE coalesce(finished_at, started_at) < ? AND (label IS NULL OR number < (
                    SELECT coalesce(max(number) FILTER (WHERE state = 'finished'), max(number))
                    FROM runs AS alike WHERE alike.label = runs.label))""",
                before,
            )
        baselines = {job.run for job in self.labelled_jobs() if job.ok}
        return [run_id for run_id in old if run_id not in baselines]

    def bytes_of(self, run_ids: Collection[str]) -> int:
        """About how much of the file they take."""
        query = """SELECT length(plan) + (SELECT total(length(result)) FROM results WHERE run = id)
            FROM runs WHERE id = ?"""
        with self._transaction() as db:
            return int(sum(db.execute(query, (each,)).fetchone()[0] for each in run_ids))

    def remove(self, run_ids: Collection[str], before: float) -> None:
        """With the older profiles, and each series that has no result left. The file shrinks."""
        with self._transaction(write=True) as db:
            db.executemany("DELETE FROM results WHERE run = ?", [(each,) for each in run_ids])
            db.executemany("DELETE FROM runs WHERE id = ?", [(each,) for each in run_ids])
            db.execute("DELETE FROM profiles WHERE taken_at < ?", (before,))
            db.execute(
                """DELETE FROM series WHERE NOT EXISTS (SELECT 1 FROM results r WHERE
                    (r.workload, r.device, r.variant, r.parameters)
                    = (series.workload, series.device, series.variant, series.parameters))"""
            )
        # Shrinking takes room for a second copy. Without it, later results reuse the freed pages.
        with self._lock, suppress(sqlite3.OperationalError):
            if run_ids or self._db.execute("PRAGMA freelist_count").fetchone()[0]:
                self._db.execute("VACUUM")
        with self._lock, self._explained():
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def add_profile(self, profile: StoredProfile) -> None:
        with self._transaction(write=True) as db:
            db.execute(
                "INSERT INTO profiles VALUES (?, ?, ?)", (profile.key, profile.taken_at, encode(profile))
            )

    def profile_of(self, result: Result) -> StoredProfile | None:
        """The newest of the same code on the same device."""
        with self._transaction() as db:
            query = "SELECT profile FROM profiles WHERE key = ? ORDER BY taken_at DESC LIMIT 1"
            row = db.execute(
                query, (profile_key(result.device, result.variant, result.artifact or ""),)
            ).fetchone()
            return decode(StoredProfile, row[0]) if row else None

    def workloads(self) -> list[str]:
        """The names that have a history."""
        with self._transaction() as db:
            return [name for (name,) in db.execute("SELECT DISTINCT workload FROM series")]

    def history(
        self,
        workload: str,
        device: str | None = None,
        variant: str | None = None,
        limit: int = 20,
        until: float = math.inf,
        parameters: Mapping[str, str] | None = None,
        label: str | None = None,
    ) -> list[Series]:
        """A series for each device, variant and parameters, with its last `limit` results up to a time."""
        names = [name and storable(name) for name in (workload, device, variant)]
        column = None if parameters is None else counters.parameters_column(parameters)
        of_runs = "label IS coalesce(?, label)", [label and storable(label)]
        with self._transaction() as db:
            keys = db.execute(
                f"""{_SERIES} WHERE workload = ? AND device = coalesce(?, device)
                    AND variant = coalesce(?, variant) AND parameters = coalesce(?, parameters)
                ORDER BY device, variant, finished_at""",
                (*names, column),
            ).fetchall()
            return [series for key in keys if (series := self._series(key, limit, until, of_runs)).points]

    def histories(self, only: RunFilter, points: int, limit: int, skip: int = 0) -> list[Series]:
        """Return the series that such runs have, each with its last `points` results in them.

        The one that was timed last comes first, and the `skip` first are left out.
        """
        of_runs, (of_results, values) = only.of_runs(), only.of_results()
        with self._transaction() as db:
            keys = db.execute(
                f"""{_SERIES} s WHERE {of_results} AND EXISTS (
                    SELECT 1 FROM results r
                    WHERE (r.workload, r.device, r.variant, r.parameters)
                        = (s.workload, s.device, s.variant, s.parameters) AND r.status != 'cancelled'
                        AND +run IN (SELECT id FROM runs INDEXED BY runs_in_order WHERE {of_runs[0]}))
                ORDER BY finished_at DESC LIMIT ? OFFSET ?""",
                (*values, *of_runs[1], limit, skip),
            ).fetchall()
            return [self._series(key, points, math.inf, of_runs) for key in keys]

    def counters(self) -> Counters:
        with self._transaction() as db:
            return counters.read(db)

    def _series(
        self, key: tuple[str, ...], limit: int, until: float, of_runs: tuple[str, Sequence[object]]
    ) -> Series:
        device, workload, variant, parameters, engine = key
        rows = self._db.execute(
            f"""SELECT run, label, results.finished_at, status, median_seconds, low_seconds, high_seconds,
                marks, conditions, git_commit, artifact, measurements
            FROM results CROSS JOIN runs INDEXED BY runs_by_id ON id = run
            WHERE device = ? AND workload = ? AND variant = ? AND parameters = ? AND results.finished_at <= ?
                AND status != 'cancelled' AND {of_runs[0]}
            ORDER BY results.finished_at DESC LIMIT ?""",
            (device, workload, variant, parameters, until, *of_runs[1], limit),
        ).fetchall()
        # Conditions seldom change along a series.
        parsed = functools.cache(functools.partial(mapping, values=str))
        points = tuple(
            Point(
                run,
                label,
                at,
                word(Status, status),
                median,
                low and (low, high),
                (*names.split(),),
                parsed(text),
                commit,
                artifact,
                mapping(values, (float, int)),
            )
            for run, label, at, status, median, low, high, names, text, commit, artifact, values in rows[::-1]
        )
        return Series(device, workload, variant, points, mapping(parameters, str), engine)

    def _ids(self, clause: str, *values: object) -> list[str]:
        return [run_id for (run_id,) in self._db.execute(f"SELECT id FROM runs {clause}", values)]

    def _newest(self, name: str, back: int = 0) -> list[str]:
        if name == "latest":
            return self._ids("ORDER BY number DESC LIMIT 1 OFFSET ?", back)
        return self._ids("WHERE label = ? ORDER BY number DESC LIMIT 1 OFFSET ?", name, back)

    def _resolve(self, reference: str) -> str:
        found = self._ids("WHERE id = ?", reference) or self._newest(reference)
        if not found and (earlier := _EARLIER.fullmatch(reference)) and self._newest(earlier[1]):
            found = self._newest(earlier[1], int(earlier[2]))
            if not found:
                raise InputError(f'no run "{reference}": "{earlier[1]}" does not go back that far')
        if not found and reference:
            found = self._ids("WHERE id > ? AND id < ? LIMIT 4", reference, reference + "\U0010ffff")
        if len(found) == 1:
            return found[0]
        if found:
            raise InputError(f'more than one run starts with "{reference}", such as {", ".join(found)}')
        recent = self._db.execute("SELECT id, label FROM runs ORDER BY number DESC LIMIT 200").fetchall()
        if not recent:
            raise InputError(f'no run "{reference}": {self.path} holds none yet. Start one with `farm run`.')
        names = ["latest", *dict.fromkeys(label or run_id for run_id, label in recent)]
        raise InputError(f'no run "{reference}"; {suggestion(reference, names, most=6)}')

    def _require(self, run_id: str) -> None:
        if not self._ids("WHERE id = ?", run_id):
            raise InputError(f'no run "{run_id}" in {self.path}')

    def _set_state(self, run_id: str, state: RunState) -> None:
        self._require(run_id)
        self._db.execute(
            "UPDATE runs SET state = ?, finished_at = ? WHERE id = ? AND state != ?",
            (state, None if state is RunState.RUNNING else time.time(), run_id, state),
        )
        whole_runs.note_gate(self._db, run_id)

    @contextmanager
    def _transaction(self, write: bool = False) -> Iterator[sqlite3.Connection]:
        with self._lock, self._explained(), schema.transaction(self._db, write):
            yield self._db

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.ProgrammingError:
            raise  # Our mistake, not the file's.
        except (sqlite3.DatabaseError, Unreadable) as error:
            # The low byte of an extended result code is the primary one.
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            kind = StoreBusy if code == sqlite3.SQLITE_BUSY else FarmError
            raise kind(f"{self.path}: {error}. {_ADVICE.get(code, _DAMAGED)}") from error
        except OSError as error:
            raise FarmError(f"{self.path}: {error.strerror}. {_WRITABLE}") from error
