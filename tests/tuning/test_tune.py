"""Searches on a real fleet: this machine, SSH, PoCL and qemu."""

import math
import os
import time
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm.s_tir import meta_schedule as ms

import farm
from farm.core.runs.job import RunOptions
from farm.core.runs.workload import Schedule
from farm.jobs.session import DeviceSession
from farm.tuning import api, confirm, trials, worker
from farm.tuning.limits import Pace
from farm.tuning.outcome import RecordComparison
from farm.tuning.pool import Pool
from tests.gpu.sessions import need_pocl
from tests.support.lab import QUICK, SMALL_MATMUL, emulated_arm, write
from tests.support.programs import need
from tests.support.sshd import Sshd, free_port
from tests.tuning import kernels


@pytest.fixture(scope="module")
def fragile(tmp_path_factory):
    with Sshd(tmp_path_factory.mktemp("fragile")) as server:
        yield server


@pytest.fixture(scope="module")
def fleet(open_fleet, sshd, fragile):
    pocl = need_pocl() | {"POCL_CACHE_DIR": str(Path(os.environ["FARM_CACHE"], "pocl"))}
    pocl["PATH"] = str(Path(need("ld", "binutils")).parent)
    return open_fleet(
        here={"local": True},
        there=sshd.entry(),
        fragile=fragile.entry(),
        off={"ssh": f"127.0.0.1:{free_port()}"},
        pocl=sshd.entry(backend="opencl", allow_cpu_opencl=True, env=pocl),
        arm={"local": True, **emulated_arm()},
    )


@pytest.fixture
def suite(tmp_path):
    def one(entry):
        entry = {"python": f"{kernels.__file__}:{entry}"} if isinstance(entry, str) else entry
        return write(tmp_path / "suite.yaml", workloads={"kernel": entry})

    return one


def run_tuned(fleet, suite, device):
    (result,) = fleet.run(suite, device, schedules="tuned", options=QUICK).results
    return result


def assert_runs_as_chosen(fleet, suite, device, tuning):
    result = run_tuned(fleet, suite, device)
    assert result.status == "ok" and result.verified
    assert ("tuning record" in result.rules) == any(kernel.uses_record for kernel in tuning.kernels)
    assert all(rule == "tuning record" or "(default: " in rule for rule in result.rules)


@pytest.fixture
def verdicts(monkeypatch):
    """Ratios that stand in for the comparisons' own, so that no test depends on a machine's speed."""
    ratios = []

    def summarise(steps_by_device):
        assert all(len(steps) == 2 for steps in steps_by_device)
        ratio = ratios.pop(0)
        return RecordComparison(ratio, (ratio - 0.05, ratio + 0.05))

    monkeypatch.setattr(confirm, "summarise", summarise)
    monkeypatch.setattr(confirm, "PAIRS", 2)
    monkeypatch.setattr("farm.tuning.kernel.CONTENDERS", 1)
    monkeypatch.setattr("farm.tuning.kernel._CONTENDING", math.inf)
    return ratios


def test_a_search_over_two_devices_gives_a_record_that_tuned_and_plain_tvm_use(fleet, suite, verdicts):
    product, seen = suite("medium_product"), []
    before = run_tuned(fleet, product, "here")
    assert before.status == "unsupported" and "no tuning records" in before.error

    verdicts += [0.5, 0.5]
    (tuning,) = farm.tune(fleet, product, ["here", "there", "off"], trials=6, on_progress=seen.append)
    assert tuning.trials == 6 and tuning.trials_by_device.keys() == {"here", "there"}
    assert [warning.split(":")[0] for warning in tuning.warnings] == ["off was left out"]
    assert seen[-1].done == 6 and tuning.kernels[0].uses_record and not verdicts
    result = run_tuned(fleet, product, "there")
    assert result.verified and result.rules == ("tuning record",)
    (workload,) = farm.load_workloads([product]).workloads
    explained = farm.explain(workload, fleet.inventory.devices[0], Schedule.TUNED)
    assert [kernel.rule for kernel in explained.kernels] == ["tuning record"]

    plain = ms.database.JSONDatabase(work_dir=str(tuning.records), allow_missing=False)
    sch = ms.tir_integration.compile_tir(plain, kernels.medium_product(), dict(tuning.target))
    a, b, c = (np.random.default_rng(seed).random((48, 48), "float32") for seed in range(3))
    tensors = [tvm.runtime.tensor(array) for array in (a, b, c)]
    tvm.compile(sch.mod, dict(tuning.target))["main"](*tensors)
    np.testing.assert_allclose(tensors[2].numpy(), a @ b, rtol=1e-4)


def test_a_record_must_win_alone_and_in_the_whole_workload(fleet, suite, verdicts):
    matmul = suite(SMALL_MATMUL | {"m": 8, "n": 16})
    for count, ratios, reason in ((2, [0.97], "found nothing faster"), (0, [0.5, 1.1], "did not speed up")):
        verdicts += ratios
        (tuning,) = farm.tune(fleet, matmul, "here", trials=count)
        assert not verdicts and not any(kernel.uses_record for kernel in tuning.kernels)
        assert any(reason in rule for rule in run_tuned(fleet, matmul, "here").rules)


@pytest.mark.slow
def test_the_rules_options_and_the_trials_share_one_budget(fleet, suite, monkeypatch):
    monkeypatch.setattr("farm.tuning.session.TuningSession._search_options", lambda _: time.sleep(20))
    monkeypatch.setattr("farm.tuning.session.LEAST_SECONDS", 0.1)
    (tuning,) = farm.tune(fleet, suite(SMALL_MATMUL | {"m": 48}), "here", trials=1000, budget=20)
    assert tuning.trials == 16


def test_an_interrupted_search_keeps_its_trials_and_the_next_goes_on(fleet, suite):
    def interrupt(progress):
        if progress.done > progress.failed:
            raise KeyboardInterrupt

    matmul = suite(SMALL_MATMUL)
    with pytest.raises(farm.TuningInterrupted) as interrupted:
        farm.tune(fleet, matmul, "here", trials=10_000, on_progress=interrupt)
    (first,) = interrupted.value.tunings
    assert 0 < first.trials < 10_000
    assert any("not confirmed yet" in rule for rule in run_tuned(fleet, matmul, "here").rules)

    (second,) = farm.tune(fleet, matmul, "here", trials=2)
    assert (second.earlier_trials, second.trials) == (first.trials, 2)
    assert not (second.records / "scratch").exists()
    assert not any("not confirmed" in kernel.reason for kernel in second.kernels)
    assert_runs_as_chosen(fleet, matmul, "here", second)


def test_each_bad_candidate_costs_one_trial(fleet, suite, tmp_path):
    workers, loop, _ = fleet.workers("here")
    session = DeviceSession(workers, "here", RunOptions())
    loop.wait(session.ready())
    pool = Pool(workers, loop, [session])
    (workload,) = farm.load_workloads([suite("root")]).workloads
    (source,) = worker.sources(workload, pool.platform)
    default = pool.wait(pool.work(worker.prepare, source, pool.platform, tmp_path / "default"))
    names = ("crashes", "hangs", "wrong", "does_not_compile", "root")
    funcs = [tvm.ir.save_json(getattr(kernels, name)()) for name in names]
    pace = Pace(1e-3, 0.5, pool.platform.backend)
    *bad, good = trials.start(pool, default, funcs, pace, tmp_path)
    assert [trial.exception().status for trial in bad] == [
        "crashed",
        "timeout",
        "wrong_result",
        "build_failed",
    ]
    assert len(good.result()) == 3
    assert pace.best_seconds == pytest.approx(np.mean(good.result()))


def test_a_search_in_which_all_fail_is_an_error(fleet, suite, monkeypatch):
    monkeypatch.setattr(trials, "BUILD_SECONDS", 1e-6)
    with pytest.raises(farm.TuningFailed, match="every trial failed: 3 build_failed") as failed:
        farm.tune(fleet, suite("product"), "here", trials=3)
    assert failed.value.tunings[0].failures == {"build_failed": 3}
    assert run_tuned(fleet, suite("product"), "here").status == "unsupported"


def test_what_cannot_be_tuned_says_why(fleet, suite):
    with pytest.raises(farm.TuningFailed, match="its author scheduled it"):
        farm.tune(fleet, suite("scheduled"), "here", trials=1)
    with pytest.raises(farm.TuningFailed, match="no records to confirm"):
        farm.tune(fleet, suite("wrong"), "here", trials=0)
    with pytest.raises(farm.TuningFailed, match="kernel on off: connect"):
        farm.tune(fleet, suite("product"), "off", trials=1)
    with pytest.raises(farm.InputError, match="negative"):
        farm.tune(fleet, suite("product"), "here", trials=-1)


def test_a_missing_extra_is_named(fleet, monkeypatch):
    find = api.util.find_spec
    monkeypatch.setattr(api.util, "find_spec", lambda name: None if name == "xgboost" else find(name))
    with pytest.raises(farm.InputError, match=r"needs xgboost.*\.\[tune\]"):
        farm.tune(fleet, "matmul", "here")


@pytest.mark.slow
def test_opencl(fleet, suite, verdicts):
    verdicts += [0.5, 0.5]
    product = suite("product")
    (tuning,) = farm.tune(fleet, product, "pocl", trials=2)
    assert tuning.target["kind"] == "opencl" and tuning.trials == 2 and tuning.kernels[0].uses_record
    assert_runs_as_chosen(fleet, product, "pocl", tuning)


@pytest.mark.slow
def test_a_guided_search_with_real_comparisons(fleet, suite):
    awkward, seen = suite("awkward_product"), []
    (tuning,) = farm.tune(fleet, awkward, "here", trials=48, on_progress=seen.append)
    assert any(p.seconds_left is not None and p.kernel and p.kernel.best_seconds for p in seen)
    (kernel,) = tuning.kernels
    assert kernel.trials == 48 and (not kernel.uses_record or kernel.comparison.interval[1] < 1)
    assert_runs_as_chosen(fleet, awkward, "here", tuning)


@pytest.mark.slow
def test_each_target_gets_its_own_search_and_records(fleet, suite):
    matmul = suite(SMALL_MATMUL | {"m": 16})
    here, arm = farm.tune(fleet, matmul, ["here", "arm"], trials=4)
    assert (here.devices, arm.devices) == (("here",), ("arm",)) and here.records != arm.records
    assert arm.trials == 4 and "emulator" in arm.warnings[0]
    assert_runs_as_chosen(fleet, matmul, "arm", arm)


@pytest.mark.faults
def test_a_lost_device_costs_at_most_one_trial(fleet, suite, fragile):
    def pull_the_plug(progress):
        if progress.done:
            fragile.stop()

    (tuning,) = farm.tune(
        fleet,
        suite(SMALL_MATMUL | {"m": 64}),
        ["here", "fragile"],
        trials=40,
        options=RunOptions(reconnect_seconds=1),
        on_progress=pull_the_plug,
    )
    assert tuning.trials == 40 and tuning.failures.get("unreachable", 0) <= 1
    assert tuning.warnings[0].startswith("fragile was lost")
