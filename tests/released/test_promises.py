"""Programs written against a release keep working, and what it stored still opens. record.py keeps each."""

import contextlib
import json
import os
import re
import shutil
import sqlite3
from pathlib import Path

import pytest
from tvm.s_tir import meta_schedule as ms

import farm
from tests.released import surface
from tests.released.record import farm_keys
from tests.support.lab import QUICK, cli

RENAMED = {"schedule": "variant", "footprint": "measurements", "usage": "scenario"}
"""What CHANGELOG.md tells users to rename, in documents, columns, labels and Python values."""
RELEASES = sorted(file.parent for file in surface.HERE.glob("*/surface.json"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def promised(release):
    return json.loads((release / "surface.json").read_text())


@pytest.fixture
def lab(release, tmp_path):
    """A user's files, with FARM_HOME as the release left it."""
    folder, home = surface.copy_lab(tmp_path / "lab"), Path(os.environ["FARM_HOME"])
    for stored in release.glob("*/"):
        shutil.copytree(stored, home / stored.name)
    with contextlib.closing(sqlite3.connect(home / "results.db")) as db:
        db.execute("PRAGMA journal_mode = WAL")
        db.executescript((release / "store.sql").read_text().replace(surface.PLACEHOLDER, str(folder)))
    return folder


def today(key_paths):
    return {re.sub(r"^(\w+)\.schedule$", r"\1.variant", path) for path in key_paths}


def assert_still_callable(old, new, where):
    names = {each["name"] for each in new}
    old = [each if each["name"] in names else each | {"name": RENAMED.get(each["name"])} for each in old]
    positional = [each["name"] for each in old if each["kind"] == "POSITIONAL_OR_KEYWORD"]
    assert [each["name"] for each in new if each["kind"] == "POSITIONAL_OR_KEYWORD"][
        : len(positional)
    ] == positional, where
    assert {each["name"] for each in old} <= {each["name"] for each in new}, where
    required_before, required_now = (
        {each["name"] for each in side if each["required"]} for side in (old, new)
    )
    assert required_now <= required_before, where


def renamed(old):
    """A stage of a build is also named `schedule`, and that has a number."""
    changed = {RENAMED[key]: value for key, value in old.items() if key in RENAMED and isinstance(value, str)}
    same = {key: value for key, value in old.items() if RENAMED.get(key) not in changed}
    return same | changed | ({"format": 2} if "format" in old else {})


def assert_holds(old, new, where):
    """Keys may be added to a document, and nothing else may change."""
    if isinstance(old, dict):
        for key, value in renamed(old).items():
            assert key in new, f"{where}.{key}"
            assert_holds(value, new[key], f"{where}.{key}")
    elif isinstance(old, list):
        assert len(new) == len(old), where
        for index, pair in enumerate(zip(old, new, strict=True)):
            assert_holds(*pair, f"{where}[{index}]")
    else:
        assert new == (pytest.approx(old) if isinstance(old, float) else old), where


def test_python_names_keep_their_members_and_parameters(promised):
    for path, old in promised["python"].items():
        new = surface.describe(path)
        assert old.get("values", {}).items() <= new.get("values", {}).items(), path
        if "parameters" in old:
            assert_still_callable(old["parameters"], new["parameters"], path)
        for name, parameters in old.get("members", {}).items():
            name = name if name in new["members"] else RENAMED.get(name, name)
            assert name in new["members"], f"{path}.{name}"
            assert_still_callable(parameters or [], new["members"][name] or [], f"{path}.{name}")


def test_commands_keep_their_flags_and_pages_their_routes(promised):
    commands = surface.commands()
    for name, old in promised["commands"].items():
        flags = [{flag for each in side for flag in each["names"]} for side in (old, commands[name])]
        assert flags[0] <= flags[1], name
        assert all(each in old for each in commands[name] if each["required"]), name
    assert set(promised["routes"]) <= set(surface.routes())


def test_stored_results_give_the_same_documents_and_metrics(promised, lab):
    documents = surface.documents()
    for old, run in zip(promised["documents"]["runs"]["runs"], documents["runs"]["runs"], strict=True):
        if "cancelled" not in old:  # That release wrongly counted cancelled jobs as failed.
            run["failed"] += run["cancelled"]
    assert_holds(promised["documents"], documents, "documents")
    samples = surface.metric_samples()
    for name, labels, value in promised["metrics"]:
        selected = [
            now for known, its, now in samples if known == name and renamed(labels).items() <= its.items()
        ]
        assert selected == [pytest.approx(value)], (name, labels)
    cli("report", "first", "-o", lab / "report.csv")
    columns = (lab / "report.csv").read_text().splitlines()[0].split(",")
    assert {RENAMED.get(name, name) for name in promised["csv_columns"]} <= set(columns)


def test_other_documents_and_the_schemas_keep_their_keys(promised, lab):
    for name, keys in surface.live_keys(lab).items():
        assert today(promised["keys"][name]) <= set(keys), name


def test_tuning_records_are_found_and_replayed(promised, lab):
    for workload in farm.load_workloads([lab / "tuned.yaml"]).workloads:
        explained = farm.explain(workload, promised["tuned_target"], "tuned")
        assert explained.kernels[-1].rule == "tuning record"
        assert any("earlier release" in each for each in explained.warnings)
    (folder,) = Path(os.environ["FARM_HOME"], "tuning").iterdir()
    assert len(ms.database.JSONDatabase(work_dir=str(folder), allow_missing=False)) >= 3


@pytest.mark.parametrize("release", [surface.HERE / "74770d9"], ids=["74770d9"])
def test_a_stored_plan_keeps_its_rate_and_copies(lab):
    with contextlib.closing(sqlite3.connect(Path(os.environ["FARM_HOME"], "results.db"))) as db, db:
        db.execute(
            "UPDATE runs SET plan = json_set(plan, '$.usage.rate_hz', 30.0, '$.usage.copies', json('true'))"
        )
    with farm.Store() as store:
        assert store.plan(store.run("cut").id).scenario == {"rate_hz": 30.0, "copies": True}


def test_a_stored_plan_is_resumed_its_series_go_on_and_kept_artifacts_run(promised, lab):
    with farm.connect(lab / "inventory.yaml") as fleet, farm.Store() as store:
        before = store.run("cut").results
        assert any(result.status == "cancelled" for result in before)
        after = fleet.resume("cut").results
        assert [r.status for r in after] == ["ok"] * 5 + ["wrong_result"]
        assert all(old == after[old.job] for old in before if old.status != "cancelled")
        for old, new in zip(store.run("first").results[:4], after, strict=False):
            assert new.workload_digest == old.workload_digest
            (series,) = store.history(new.workload, "here", "default")
            assert [point.label for point in series.points] == ["first", "second", "cut"]
        if "portable" in {run.label for run in store.runs()}:  # The release kept artifacts.
            gated = fleet.run(lab / "suite.yaml", "generic", against="portable", options=QUICK)
            assert [(r.status, r.artifact) for r in gated.results if r.is_kept] == [
                ("ok", old.artifact) for old in store.run("portable").results[:5]
            ]


@pytest.mark.slow
def test_the_commands_that_start_a_farm_keep_their_keys(promised, lab):
    for name, keys in farm_keys(lab).items():
        # Which kernels get a comparison, and which trials fail, is left to chance.
        stable = {
            key for key in promised["keys"][name] if "comparison." not in key and "failures." not in key
        }
        assert today(stable) <= set(keys), name
