import contextlib
import dataclasses
import json
import math
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

import farm
from farm import OnnxModel
from farm.core.errors import FarmError, InputError, Status
from farm.core.lab.telemetry import Telemetry
from farm.core.runs import workload as kinds
from farm.core.runs.job import Job, Plan, RunOptions, Sampling
from farm.core.runs.result import RunState, Stopped
from farm.core.runs.variant import Variant
from farm.core.system import folders
from farm.core.system.drafts import write_whole
from farm.results import Store
from farm.results.storage import schema
from farm.results.storage.documents import encode
from tests.results import made
from tests.support.programs import lacking

ROOT = Path(__file__).parents[2]


@pytest.fixture
def store():
    with Store() as opened:
        yield opened


def sql(path, statement, *values):
    with closing(sqlite3.connect(path)) as db, db:
        return db.execute(statement, values).fetchall()


def python(code, **options):
    prelude = "from farm.results import Store\nfrom tests.results import made\n"
    return subprocess.Popen([sys.executable, "-c", prelude + code], cwd=ROOT, text=True, **options)


def test_every_kind_of_workload_comes_back_as_it_was_planned(store):
    function = kinds.UserFunction(Path("/lab/kernels.py"), "build")
    definitions = [
        kinds.Matmul(),
        kinds.Matmul("dense", 1, 2, 3),
        kinds.Conv2d(),
        kinds.Network("resnet18"),
        OnnxModel(Path("/lab/é.onnx"), {"n": 1, "ids": (1, 8), "scalar": ()}, Path("/lab/in.npz")),
        kinds.PythonKernel(function, function),
        kinds.Library(Path("/lab/add.so"), "add", (kinds.Tensor((4,), "int8"),)),
    ]
    jobs = [
        Job(n, "01", kinds.Workload("w", d), Variant(kinds.Schedule.NAIVE)) for n, d in enumerate(definitions)
    ]
    plan = Plan(tuple(jobs), RunOptions(math.inf, sampling=Sampling(cold_cache=True)), "1.10", "/lab/l.yaml")
    store.create_run(plan, "a")
    assert store.plan("a") == plan
    assert store.run("a").label == "1.10"
    assert store.path == folders.home() / "results.db"


def test_results_come_back_whole_and_in_job_order(store):
    reading = Telemetry({"soc": 51.5}, throttled=False, governors={"cpu0": "ondemand"})
    good = made.result(job=1, device=made.AWKWARD, processes=made.processes([1, 2], after=reading))
    bad = made.failure(Status.CRASHED, build_seconds={"lower": 1.5})
    run = store.run(made.stored(store, good, bad))
    assert run.results == (bad, good)
    assert run.results[0].status is Status.CRASHED
    assert run.state is RunState.FINISHED
    assert run.finished_at >= run.started_at


def test_nan_and_bytes_that_are_no_text_can_be_stored(store):
    wrong = made.failure(Status.WRONG_RESULT, workload="w\udcff", error="said \udcff", max_abs_error=math.nan)
    made.stored(store, wrong, label="l\udcff")
    (found,) = store.run("l\udcff").results
    assert math.isnan(found.max_abs_error)
    assert found.error == "said ?"


def test_a_run_is_created_once_and_a_job_has_one_result(store):
    store.create_run(made.plan(2, "first"), "a")
    first = made.result(1.0)
    store.add_result("a", first)
    store.create_run(made.plan(5, "second"), "a")
    store.add_result("a", made.result(2.0))
    run = store.run("a")
    assert (run.label, run.jobs, run.results) == ("first", 2, (first,))
    assert store.counters().jobs == {("pi", "ok"): 1}


def test_reopening_drops_only_what_is_worth_trying_again_and_no_count_falls(store):
    statuses = [Status.CRASHED, Status.CANCELLED, Status.UNREACHABLE]
    run_id = made.stored(store, made.result(job=3), *(made.failure(s, job) for job, s in enumerate(statuses)))
    counts = store.counters().jobs
    store.reopen(run_id)
    run = store.run(run_id)
    assert [result.job for result in run.results] == [0, 3]
    assert (run.state, run.finished_at) == (RunState.RUNNING, None)
    assert store.counters().jobs == counts
    store.add_result(run_id, made.result(job=1))
    (summary,) = store.runs()
    assert (summary.jobs, summary.ok, summary.failed) == (4, 2, 1)


@pytest.mark.parametrize(
    ("reference", "expected"),
    [
        ("abc1", "abc1"),
        ("abd", "abd2"),
        ("latest", "ff03"),
        ("latest~2", "abc1"),
        ("nightly", "abd2"),
        ("nightly~1", "abc1"),
        ("abc", "ff03"),
    ],
)
def test_references(store, reference, expected):
    for run_id, label in [("abc1", "nightly"), ("abd2", "nightly"), ("ff03", "abc")]:
        store.create_run(made.plan(label=label), run_id)
    assert store.resolve(reference) == expected


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("ab", "more than one run"),
        ("nihgtly", 'did you mean "nightly"'),
        ("nightly~2", "does not go back"),
        ("", "no run"),
        ("%", "no run"),
    ],
)
def test_bad_references(store, reference, message):
    for run_id in ("abc1", "abd2"):
        store.create_run(made.plan(label="nightly"), run_id)
    with pytest.raises(InputError, match=message):
        store.resolve(reference)


def test_an_empty_store_says_how_to_fill_it(store):
    with pytest.raises(InputError, match="farm run"):
        store.run("latest")
    with pytest.raises(InputError, match="no run"):
        store.add_result("absent", made.result())


def test_history_keeps_the_newest_of_each_series_and_finds_changes_across_a_failure(store):
    for threads in (1, 2, 2):
        made.stored(store, made.result(threads=threads), made.result(job=1, device="orin"))
    made.stored(store, made.failure(Status.CRASHED))
    made.stored(store, made.failure(Status.CANCELLED))
    made.stored(store, made.result(threads=4))
    orin, pi = store.history("mm", limit=4)
    assert len(orin.points) == 3
    assert [point.status for point in pi.points] == ["ok", "ok", "crashed", "ok"]
    assert [list(map(str, found)) for found in pi.changes()] == [[], [], [], ["threads: 2 -> 4"]]
    assert store.history("mm", device="orin", limit=4) == [orin]
    assert store.history("mm", variant="naive") == []


def test_documents_with_fewer_or_more_fields_stay_readable(store):
    run_id = made.stored(store, made.result())
    document = {"job": 0, "device": "pi", "workload": "mm", "variant": "default", "status": "ok"}
    document |= {"processes": [{"samples_seconds": [0.5], "fan_rpm": 9}], "from_the_future": True}
    sql(store.path, "UPDATE results SET result = ?", json.dumps(document))
    (found,) = store.run(run_id).results
    assert (found.median_seconds, found.warnings) == (0.5, ())


def test_an_older_file_is_migrated_and_a_newer_one_refused(monkeypatch):
    with Store() as store:
        run_id = made.stored(store, made.result())
    with monkeypatch.context() as later:
        later.setattr(schema, "MIGRATIONS", (*schema.MIGRATIONS, ("ALTER TABLE runs ADD COLUMN note TEXT",)))
        with Store() as store:
            assert store.run(run_id).ok
        assert sql(store.path, "SELECT note FROM runs") == [(None,)]
    with pytest.raises(FarmError, match=r"results\.db: written by a newer farm"):
        Store()


def test_damage_is_reported_with_the_file(store, tmp_path):
    made.stored(store, made.result())
    sql(store.path, "UPDATE results SET result = '{'")
    with pytest.raises(FarmError, match=r"results\.db: a stored result cannot be read"):
        store.run("latest")
    (tmp_path / "junk.db").write_text("not a database " * 100)
    with pytest.raises(FarmError, match=r"junk\.db: file is not a database.*move it aside"):
        Store(tmp_path / "junk.db")
    with pytest.raises(FarmError, match=r"junk\.db/results\.db.*FARM_HOME"):
        Store(tmp_path / "junk.db" / "results.db")


def test_a_full_disk_is_named_and_loses_nothing_stored(store):
    store.create_run(made.plan(2), "a")
    store.add_result("a", made.result())
    large = made.failure(Status.CRASHED, job=1, error="x" * 100_000)
    store._db.execute("PRAGMA max_page_count = 1")  # SQLite then fails as it does on ENOSPC.
    with pytest.raises(FarmError, match=r"results\.db: database or disk is full.*farm resume"):
        store.add_result("a", large)
    assert store.counters().jobs == {("pi", "ok"): 1}
    store._db.execute("PRAGMA max_page_count = 100000")
    store.add_result("a", large)
    assert len(store.run("a").results) == 2


def test_processes_that_start_together_share_one_new_file():
    code = """
input()
with Store() as store:
    store.create_run(made.plan(40), "a")
    for job in range(40):
        store.add_result("a", made.result(job=job))
"""
    writers = [python(code, stdin=subprocess.PIPE) for _ in range(3)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda writer: writer.communicate("\n"), writers))
    assert [writer.returncode for writer in writers] == [0, 0, 0]
    with Store() as store:
        assert store.run("a").ok
        assert store.counters().jobs == {("pi", "ok"): 40}


def test_threads_share_one_store(store):
    store.create_run(made.plan(40), "a")
    first = made.result()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda job: store.add_result("a", dataclasses.replace(first, job=job)), range(40)))
    assert store.run("a").ok


def test_the_store_is_whole_after_its_writer_is_killed():
    code = """
store = Store()
store.create_run(made.plan(), "a")
for job in range(10**9):
    store.add_result("a", made.result(job=job))
    print(job, flush=True)
"""
    with python(code, stdout=subprocess.PIPE) as writer:
        for _ in range(50):
            writer.stdout.readline()
        writer.kill()
    with Store() as store:
        jobs = [result.job for result in store.run("a").results]
        assert len(jobs) >= 50
        assert jobs == list(range(store.counters().jobs["pi", "ok"]))
    assert sql(store.path, "PRAGMA integrity_check") == [("ok",)]


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE results SET conditions = '{'",
        "UPDATE results SET conditions = '[]'",
        "UPDATE results SET status = 'odd'",
        "UPDATE series SET build_seconds = 'x'",
        "UPDATE runs SET state = 'odd'",
        "UPDATE runs SET plan = replace(plan, 'default', 'a later variant')",
    ],
)
def test_a_damaged_column_is_reported_with_the_file(store, damage):
    run_id = made.stored(store, made.result())
    with contextlib.closing(sqlite3.connect(store.path)) as db, db:
        db.execute(damage)
    with pytest.raises(FarmError, match=r"results\.db: a stored"):
        store.history("mm"), store.counters(), store.runs(), store.plan(run_id)


def test_a_resume_drops_a_partial_timing_and_cancelled_jobs_are_not_failures(tmp_path):
    results = (
        made.result(),
        made.result(job=1, stopped=Stopped.INTERRUPTED),
        made.failure(Status.CANCELLED, 2),
    )
    with Store(tmp_path / "results.db") as store:
        run_id = made.stored(store, *results)
        assert [(run.ok, run.failed, run.cancelled) for run in store.runs()] == [(2, 0, 1)]
        store.reopen(run_id)
        assert [result.job for result in store.run(run_id).results] == [0]


def test_pruning_spares_the_newest_finished_run_of_each_label_and_drops_empty_series(tmp_path):
    with Store(tmp_path / "results.db") as store:
        old, named, cut = (made.stored(store, made.result(), label="main") for _ in range(3))
        scratch = made.stored(store, made.failure(Status.CRASHED, workload="scratch"))
        store.set_state(cut, RunState.CANCELLED)
        going = store.unnamed_runs(1e12)
        assert store.unnamed_runs(0) == [] and set(going) == {old, scratch}
        store.remove(going, 1e12)
        assert [run.id for run in store.runs()] == [cut, named] and store.workloads() == ["mm"]


def test_pruning_on_a_disk_without_room_to_shrink_the_file_still_removes(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=3m", "small-disk", tmp_path]).returncode:
        lacking("mounting a small disk needs root")
    try:
        with Store(tmp_path / "results.db") as store:
            going = made.stored(store, made.result())
            staying = made.stored(store, made.failure(Status.CRASHED, workload="x" * 50_000))
        (tmp_path / "other").write_bytes(bytes(shutil.disk_usage(tmp_path).free - 250_000))
        with Store(tmp_path / "results.db") as store:
            store.remove([going], 0)
            assert [run.id for run in store.runs()] == [staying]
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_the_variants_settings_and_drain_reasons_of_version_4_are_migrated(monkeypatch):
    names = {
        "openvino+bfloat16+2threads": Variant("default", "openvino", "bfloat16", None, 2, {"KEY": "1"}),
        "tuned+int8@abc": Variant("tuned", compute="int8", kept="abc"),
    }
    plan = json.loads(encode(made.plan(2))) | {"engine_settings": {"openvino": {"KEY": "1"}}}
    for job, name in zip(plan["jobs"], names, strict=True):
        job["schedule"], _ = name, job.pop("variant")
    with monkeypatch.context() as earlier:
        earlier.setattr(schema, "MIGRATIONS", schema.MIGRATIONS[:4])
        with contextlib.closing(schema.connect(folders.store())) as db:
            columns = "id, state, started_at, jobs, plan"
            db.execute(
                f"INSERT INTO runs ({columns}) VALUES ('old', 'finished', 1, 2, ?)", (json.dumps(plan),)
            )
    farm.drain("pi")
    (drain,) = (folders.home() / "drained").iterdir()
    drain.write_text("pi")
    write_whole(folders.home() / "drain-reasons" / drain.name, b"new fan")
    with Store() as store:
        assert {job.variant.name: job.variant for job in store.plan("old").jobs} == names
    assert farm.drain_reasons() == {"pi": "new fan"}
