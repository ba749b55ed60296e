"""New artifacts against kept ones, on a device whose noise is known."""

import json
import os
import random
import re
import shutil
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from farm.api import planning, upkeep
from farm.core.errors import BuildFailed, InputError
from farm.core.lab.device import Device
from farm.core.lab.platform import Platform
from farm.core.runs.artifact import EXPECTED
from farm.core.runs.bundle import Bundle
from farm.core.runs.job import Plan, RunOptions
from farm.core.runs.result import RunState
from farm.core.runs.workload import Matmul, Suite, Workload
from farm.core.system import folders
from farm.engines import kept
from farm.jobs import control_files
from farm.jobs.baselines import enforce_kept_limit
from farm.measure import scenarios
from farm.results import Store, compare, layout, write_report
from farm.results.report.json_forms import run_json
from farm.results.report.metrics import metrics_text
from farm.results.storage.store import new_run_id
from tests.jobs.fake import FACTS, MM, FakeWorkers, exactly, execute, jobs

WEIGHTS = bytes(100_000)
OTHER, THIRD = Workload("other", Matmul(m=4)), Workload("third", Matmul(m=2))


class Lab(FakeWorkers):
    """Its library holds the time that a call takes."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.noise, self.random = folder, 0.002, random.Random(0)
        self.failing, self.scenario, self.process_seconds = set(), {}, 0.25
        self.seconds = lambda artifact: (
            float((artifact.folder / "library.so").read_text()) * self.random.lognormvariate(0, self.noise)
        )

    async def build(self, request, seconds):
        if request.workload.name in self.failing:
            raise BuildFailed("broken")
        self.folder.mkdir(exist_ok=True)
        files = {"library.so": str(self.code).encode(), "weights": WEIGHTS}
        for name, content in (files | {EXPECTED: b"outputs"}).items():
            (self.folder / name).write_bytes(content)
        bundle = Bundle.of(self.folder / name for name in files)
        return replace(await super().build(request, seconds), folder=self.folder, bundle=bundle)

    async def measure(self, claim, task):
        return replace(await super().measure(claim, task), seconds=self.process_seconds)

    def run(self, code, label=None, against=None, percent=3, room=1e9, workload=MM, more=(), options=None):
        shutil.rmtree(self.folder, ignore_errors=True)
        self.code, self.timed, run_id = code, [], new_run_id()
        jobs = planning.jobs_of(Suite((workload, *more)), [Device("pi")])
        plan = Plan(jobs, options or RunOptions(), label, None, f"commit-{code}", scenario=self.scenario)
        plan = replace(plan, kept_limit_bytes=room if label else 0)
        if against:
            plan = replace(
                planning.timed_against(plan, planning.baselines(against)), regression_percent=percent
            )
        with Store() as store, control_files.running(run_id, afresh=True):
            store.create_run(plan, run_id)
            for result in execute(self, plan, run_id):
                store.add_result(run_id, result)
            store.set_state(run_id, RunState.FINISHED)
            if label:
                enforce_kept_limit(store, room)
            return store.run(run_id)

    def gate(self, code, **arguments):
        return run_json(self.run(code, against="main", **arguments))


@pytest.fixture
def lab(tmp_path):
    made = Lab(tmp_path / "cache")
    made.main = made.run(1.0, "main")
    return made


def test_a_slowdown_fails_once_more_pairs_confirm_it(lab):
    found = lab.gate(1.05)
    new, kept = found["results"]
    assert (kept["variant"], kept["artifact"]) == (f"default@{lab.main.id}", lab.main.results[0].artifact)
    assert (kept["commit"], new["commit"]) == ("commit-1.0", "commit-1.05")
    (pair,) = found["comparisons"]
    assert (pair["ratio"], pair["verdict"], pair["interleaved"]) == (
        pytest.approx(1.05, abs=0.005),
        "slower",
        True,
    )
    assert (found["gate"]["outcome"], len(new["processes"]), len(kept["processes"])) == ("failed", 20, 20)


@pytest.mark.parametrize("code", [0.5, 1.001, 1.02])
def test_what_is_clearly_within_the_limit_passes_early(lab, code):
    assert lab.gate(code)["gate"]["outcome"] == "passed"
    assert len(lab.timed) == 16


def test_noise_gets_more_pairs_within_the_budget_and_what_stays_open_is_said(lab):
    lab.noise = 0.3
    found = lab.gate(1.03)
    assert found["gate"]["outcome"] == "undecided" and "raise --budget" in found["gate"]["undecided"][0]
    assert 118 < sum(p["device_seconds"] for result in found["results"] for p in result["processes"]) <= 120


def test_an_exact_number_of_processes_is_kept_to_except_by_a_gate(lab):
    lab.gate(1.05, options=exactly(3), percent=None)
    assert len(lab.timed) == 6
    lab.noise = 0.5
    assert lab.gate(4.3, options=exactly(3))["gate"]["outcome"] == "failed"


@pytest.mark.parametrize(("code", "outcome"), [(1.3, "failed"), (1.0001, "passed")])
def test_a_slow_kernel_gets_the_pairs_that_its_verdict_needs(lab, code, outcome):
    lab.noise, lab.process_seconds = 0.02, 12
    assert [lab.gate(code)["gate"]["outcome"] for _ in range(10)] == [outcome] * 10


def test_a_duration_is_repeated_until_the_gate_can_decide(lab):
    lab.scenario, lab.process_seconds = {"duration_seconds": 600}, 600
    options = scenarios.chosen(lab.scenario).options(RunOptions())
    assert lab.gate(2.0, options=options)["gate"]["outcome"] == "failed"
    assert len(lab.timed) == 10
    lab.noise = 0.3
    assert lab.gate(1.03, options=options)["gate"]["outcome"] == "undecided"
    assert len(lab.timed) == 10


def test_the_same_artifact_is_the_same_and_timed_once(lab):
    found = lab.gate(1.0)
    (pair,) = found["comparisons"]
    assert (pair["verdict"], pair["ratio"], pair["same_artifact"]) == ("same", 1, True)
    assert (found["gate"]["outcome"], len(lab.timed)) == ("passed", len(found["results"][0]["processes"]))


def test_other_work_under_the_same_name_gets_no_verdict(lab):
    run = lab.run(2.0, against="main", workload=Workload("mm", Matmul(m=16)))
    (pair,) = run_json(run)["comparisons"]
    assert (pair["verdict"], pair["different_work"]) == ("inconclusive", "m=8 -> m=16")
    assert run_json(run)["gate"]["outcome"] == "undecided"
    assert [row[-1] for row in layout.results_table(run).rows] == ["m=16", "m=8"]
    with Store() as store:
        assert [series.parameters for series in store.history("mm")] == [{"m": "8"}, {"m": "16"}]
        gauges = [
            line
            for line in metrics_text(store).decode().splitlines()
            if line.startswith("farm_benchmark_lat")
        ]
    assert len(gauges) == 2 and 'parameters="m=16"' in gauges[0]


def rewrite(manifest, **fields):
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | fields))


@pytest.mark.parametrize(
    ("harm", "said"),
    [
        (lambda lab, files, manifest: files[0].write_bytes(b"x" * files[0].stat().st_size), "is damaged"),
        (lambda lab, files, manifest: files[-1].unlink(), "is damaged"),
        (lambda lab, files, manifest: manifest.write_text("{"), "cannot be read"),
        (lambda lab, files, manifest: rewrite(manifest, format=2), "format 2"),
        (
            lambda lab, *_: setattr(
                lab, "facts", replace(FACTS, platform=Platform({"kind": "llvm"}, "x86_64"))
            ),
            "is now",
        ),
        (
            lambda lab, *_: setattr(
                lab, "facts", replace(FACTS, platform=Platform({}, "aarch64"), model="A53")
            ),
            "A53",
        ),
    ],
)
def test_a_kept_artifact_that_cannot_run_is_reported_and_not_built_again(lab, harm, said):
    harm(lab, sorted((folders.kept() / "files").iterdir()), *folders.kept().rglob("*.json"))
    found = lab.gate(1.0)
    assert [result["status"] for result in found["results"]] == ["ok", "unsupported"]
    assert found["gate"]["outcome"] == "failed" and said in found["gate"]["failures"][0]
    assert len(lab.cache) == 1


def test_it_still_runs_when_the_compiler_chooses_another_target_for_the_same_processor(lab):
    lab.facts = replace(FACTS, platform=Platform({"kind": "llvm", "mattr": ["+dotprod"]}, "aarch64"))
    (pair,) = lab.gate(0.5)["comparisons"]
    assert (pair["verdict"], [each["condition"] for each in pair["differences"]]) == (
        "faster",
        ["target.mattr"],
    )


def test_files_are_kept_once_and_within_the_limit_with_each_labels_newest_last(lab):
    def kept_bytes():
        return sum(file.stat().st_size for file in (folders.kept() / "files").iterdir())

    three_runs = kept_bytes() + 6
    superseded, newest, other = (
        lab.run(*each, room=three_runs) for each in [(2.0, "pr"), (3.0, "pr"), (4.0, "b")]
    )
    assert kept_bytes() == three_runs < 1.01 * len(WEIGHTS)
    assert [planning.kept_run(run.id) for run in (lab.main, newest, other)] == [lab.main, newest, other]
    with pytest.raises(InputError, match="FARM_KEPT_LIMIT_GB"):
        planning.kept_run(superseded.id)
    (result,) = lab.run(5.0, "huge", room=10).results
    assert result.status == "ok" and "is not kept" in result.warnings[0]


def test_what_a_running_run_is_timed_against_is_not_pruned(lab):
    with Store() as store:
        store.create_run(Plan(jobs(kept=lab.main.id)), running := new_run_id())
    with control_files.running(running, afresh=True):
        lab.run(2.0, "main", room=len(WEIGHTS) + 10)
        assert upkeep.prune(0).runs == () and planning.kept_run(lab.main.id) == lab.main
    assert lab.main.id in upkeep.prune(0).runs


def test_a_run_that_cannot_be_a_baseline_is_refused(lab):
    with pytest.raises(InputError, match="only a run with a --label"):
        lab.run(1.0, against=lab.run(1.0).id)
    with pytest.raises(InputError, match="timed none of these"):
        lab.gate(1.0, workload=Workload("other", Matmul()))
    with pytest.raises(InputError, match="needs --against"):
        planning.kept_run(None, 3)


def test_each_job_is_timed_against_the_newest_run_in_which_it_was_good(lab):
    both = lab.run(1.0, "main", more=[OTHER])
    lab.failing = {"other"}
    newer = lab.run(2.0, "main", more=[OTHER], room=len(WEIGHTS) + 10)
    lab.failing = {"mm", "other"}
    broken = lab.run(2.0, "main", more=[OTHER], room=1)
    assert upkeep.prune(0).runs == (lab.main.id,) and planning.kept_run("main") == newer != broken
    lab.failing = set()
    found = lab.gate(2.0, more=[OTHER])
    assert [r["variant"] for r in found["results"]][1::2] == [f"default@{newer.id}", f"default@{both.id}"]
    assert [pair["verdict"] for pair in found["comparisons"]] == ["same", "slower"]
    assert (found["gate"]["outcome"], found["against"]) == ("failed", newer.id)


def test_a_job_that_was_never_good_is_not_new(lab):
    lab.failing = {"other"}
    lab.run(1.0, "main", more=[OTHER])
    lab.failing = set()
    gate = lab.gate(1.0, more=[OTHER])["gate"]
    assert (gate["outcome"], gate["new"]) == ("undecided", [])
    assert "no earlier run could time it" in gate["undecided"][0]


def test_new_and_vanished_jobs_are_named(lab, tmp_path):
    lab.run(1.0, "main", more=[OTHER])
    lab.run(1.0, "main", workload=Workload("another suite", Matmul()))
    run = lab.run(1.0, against="main", more=[THIRD])
    with Store() as store:
        for name in ("r.xml", "r.md"):
            write_report(tmp_path / name, store, run)
    headline = (tmp_path / "r.md").read_text().splitlines()[0]
    assert re.fullmatch(r"### The gate passed.*; 1 new job: .*third.*; 1 vanished job: .*other.*", headline)
    root = ElementTree.parse(tmp_path / "r.xml").getroot()
    said = {c.get("name").split()[0]: s.get("message") for c in root[0] for s in c.iter("skipped")}
    assert {name: text.partition(":")[0] for name, text in said.items()} == {
        "third": "new",
        "other": "vanished",
    }
    assert set(root.attrib) == {"tests", "failures", "errors"}


def test_a_run_that_was_killed_does_not_pass(lab):
    run = lab.run(1.0, against="main")
    assert run_json(replace(run, jobs=run.jobs + 2))["gate"]["outcome"] == "failed"


def test_the_limit_spares_baselines_and_running_runs_but_not_proposals_or_idle_labels(lab):
    room = len(WEIGHTS) + 10
    proposal, idle = lab.run(2.0, "pr-1", against="main"), lab.run(3.0, "release")
    os.utime(folders.kept() / "runs" / idle.id, (0, 0))
    concurrent = lab.run(4.0, "pr-2", against="main")
    with control_files.running(concurrent.id, afresh=True):
        other = lab.run(5.0, "other", room=room)
    runs = (lab.main, proposal, idle, concurrent, other)
    assert [kept.has_artifacts(run.id) for run in runs] == [True, False, False, True, True]


def test_reports_and_compare_use_the_interleaved_pairs(lab, tmp_path):
    run = lab.run(1.1, against="main")
    with Store() as store:
        assert compare(lab.main, run, store).pairs[0].drift is None
        for name in ("r.xml", "r.md", "r.html", "r.csv"):
            write_report(tmp_path / name, store, run)
            assert "slower" in (tmp_path / name).read_text()
    (suite,) = ElementTree.parse(tmp_path / "r.xml").getroot()
    assert (suite.get("tests"), suite.get("failures")) == ("1", "1")
    assert "slower (limit 3%)" in suite.find("testcase/failure").get("message")
    visible = (tmp_path / "r.md").read_text().partition("<details>")[0]
    assert (
        visible.startswith("### The gate failed")
        and "commit-1.0" in visible
        and len(visible.splitlines()) < 12
    )
