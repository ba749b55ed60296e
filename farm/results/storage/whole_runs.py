"""Reading a run with all its results, and noting its gate's outcome so that a list of runs need not."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Sequence

from farm.core.runs.limits import Limits
from farm.core.runs.result import Result, Run, RunState, Unpaired
from farm.results.storage.documents import decode, word


def read(db: sqlite3.Connection, run_id: str, only: Sequence[int] | None = None) -> Run:
    """With `only`, it is read as if it had no results but those of these jobs."""
    label, state, started_at, finished_at, jobs, commit, against, percent, unpaired, limits = db.execute(
        """SELECT label, state, started_at, finished_at, jobs, git_commit, against, regression_percent,
            CASE WHEN against IS NOT NULL THEN json_extract(plan, '$.unpaired') END,
            CASE WHEN instr(plan, '"search":{') THEN json_extract(plan, '$.search.limits') END
        FROM runs WHERE id = ?""",
        (run_id,),
    ).fetchone()
    chosen = "" if only is None else "AND job IN (SELECT value FROM json_each(:only))"
    query = f"SELECT result FROM results WHERE run = :run {chosen} ORDER BY job"
    rows = db.execute(query, {"run": run_id, "only": json.dumps(only)})
    results = tuple(decode(Result, row[0]) for row in rows)
    if only is not None:
        jobs += (
            len(results) - db.execute("SELECT count(*) FROM results WHERE run = ?", (run_id,)).fetchone()[0]
        )
    gate = (commit, against, percent, decode(Unpaired, unpaired or "{}"))
    return Run(
        run_id,
        label,
        word(RunState, state),
        started_at,
        finished_at,
        jobs,
        results,
        *gate,
        limits and decode(Limits, limits),
    )


def note_gate(db: sqlite3.Connection, run_id: str) -> None:
    """Store the outcome if the run has a gate and has ended, and otherwise that it has none."""
    # They import the store, for comparisons that read a series' history.
    from farm.results.analysis.comparison import compare_kept
    from farm.results.analysis.gate import gate_of

    query = "SELECT finished_at AND against NOTNULL AND regression_percent NOTNULL FROM runs WHERE id = ?"
    gate = gate_of(compare_kept(read(db, run_id))) if db.execute(query, (run_id,)).fetchone()[0] else None
    db.execute("UPDATE runs SET gate = ? WHERE id = ?", (gate and gate.outcome, run_id))
