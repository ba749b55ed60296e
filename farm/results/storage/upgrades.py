"""The steps of the store's migrations that SQL alone cannot take.

Each takes the documents as the version before its own wrote them.
"""

from __future__ import annotations

import json
import re
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from farm.core.runs.job import Plan
from farm.core.runs.result import Result
from farm.core.system.drafts import write_whole
from farm.results.storage import counters, whole_runs
from farm.results.storage.documents import Unreadable, decode

_NAME = re.compile(r"([^+@]*)(?:\+(b?float16|int8))?(?:\+([1-9][0-9]*)threads?)?(?:@(.+))?")
_SCHEDULES = ("naive", "default", "tuned")
_DAMAGE = (Unreadable, ValueError, LookupError, TypeError, AttributeError)
"""A damaged document is left as it is, and reported when it is read."""


def rewrite_plans(db: sqlite3.Connection) -> None:
    """Give each job its variant's parts and settings in place of a name, and the plan its scenario."""
    for number, text in _rows(db, "runs", "plan"):
        with suppress(*_DAMAGE):
            plan = json.loads(text)
            settings = plan.pop("engine_settings", {})
            plan["scenario"] = {name: value for name, value in plan.pop("usage", {}).items() if value}
            for job in plan["jobs"]:
                variant = job["variant"] = _parts(job.pop("schedule"))
                variant["settings"] = settings.get(variant["engine"], {})
                if (snapshot := job["workload"].get("snapshot")) and snapshot["evaluation"]:
                    snapshot["evaluation"] = (
                        "gone"  # It is a pickle of earlier classes, so a resume redoes it.
                    )
            db.execute("UPDATE runs SET plan = ? WHERE rowid = ?", (_compact(plan), number))


def give_first_results_their_parameters(db: sqlite3.Connection) -> None:
    """The results of version 1, which name no artifact, have their parameters only in their run's plan."""
    for (run_id,) in db.execute("SELECT DISTINCT run FROM results WHERE artifact IS NULL").fetchall():
        with suppress(*_DAMAGE):
            (text,) = db.execute("SELECT plan FROM runs WHERE id = ?", (run_id,)).fetchone()
            db.executemany(
                """UPDATE results SET parameters = ?
                WHERE run = ? AND job = ? AND artifact IS NULL AND parameters = '{}'""",
                [
                    (counters.parameters_column(job.workload.parameters), run_id, job.number)
                    for job in decode(Plan, text).jobs
                ],
            )


def rewrite_results(db: sqlite3.Connection) -> None:
    """Give each result its variant's parts and its measurements, and work each series out again."""
    for number, text, name, parameters, finished_at in _rows(
        db, "results", "result, variant, parameters, finished_at"
    ):
        with suppress(*_DAMAGE):
            parts = _parts(name)
            document = json.loads(text) | {"variant": name, "kept": parts["kept"]}
            document["schedule"] = parts["schedule"] if parts["engine"] == "tvm" else None
            document.setdefault("parameters", json.loads(parameters))
            result = decode(Result, text := _compact(document))
            db.execute(
                "UPDATE results SET result = ?, measurements = ? WHERE rowid = ?",
                (text, counters.measurements_column(result), number),
            )
            counters.update_series(db, result, finished_at)


def judge_gates(db: sqlite3.Connection) -> None:
    for (run_id,) in db.execute("SELECT id FROM runs WHERE regression_percent IS NOT NULL").fetchall():
        with suppress(*_DAMAGE):
            whole_runs.note_gate(db, run_id)


def _parts(name: str) -> dict[str, Any]:
    if not (found := _NAME.fullmatch(name)):
        raise ValueError(name)
    first, compute, threads, kept = found.groups()
    schedule, engine = (first, "tvm") if first in _SCHEDULES else ("default", first)
    rest = {"compute": compute or "float32", "kept": kept, "threads": threads and int(threads)}
    return {"schedule": schedule, "engine": engine, **rest}


def _rows(db: sqlite3.Connection, table: str, columns: str) -> Iterator[tuple[Any, ...]]:
    """Read one row at a time, since a store can be larger than memory and is being written meanwhile."""
    for (number,) in db.execute(f"SELECT rowid FROM {table} ORDER BY rowid").fetchall():
        yield db.execute(f"SELECT rowid, {columns} FROM {table} WHERE rowid = ?", (number,)).fetchone()


def _compact(document: object) -> str:
    return json.dumps(document, ensure_ascii=False, separators=(",", ":"))


def merge_drain_reasons(db: sqlite3.Connection) -> None:
    """Move each reason from its own folder, which lies beside the store, into its device's drain file."""
    reasons = Path(db.execute("PRAGMA database_list").fetchone()[2]).with_name("drain-reasons")
    for reason in reasons.glob("*"):
        with suppress(OSError):
            drain = reasons.with_name("drained") / reason.name
            write_whole(drain, drain.read_bytes().partition(b"\0")[0] + b"\0" + reason.read_bytes())
    shutil.rmtree(reasons, ignore_errors=True)
