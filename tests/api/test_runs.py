"""Runs on this machine, an x86 device behind sshd, and an aarch64 one behind sshd under qemu."""

import secrets
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import pytest

import farm
from farm.core.errors import OutOfMemory
from farm.core.lab.platform import Facts, Platform
from farm.core.runs.artifact import Artifact, BuildRequest
from farm.core.runs.bundle import Bundle
from farm.core.runs.job import Sampling
from farm.core.runs.result import Stopped
from farm.core.runs.variant import Variant
from farm.engines import cache
from farm.jobs.session import refuse_oversized
from tests.support import lab
from tests.support.lab import QUICK, SMALL_MATMUL, kernel, write
from tests.support.sshd import free_port

KERNELS = """
import os, signal, time
import numpy as np
from tvm import te

def scaled(factor):
    a = te.placeholder((64,), "float32", name="a")
    return te.create_prim_func([a, te.compute((64,), lambda i: a[i] * factor, name="b")])

def root():
    a = te.placeholder((64,), "float32", name="a")
    return te.create_prim_func([a, te.compute((64,), lambda i: te.sqrt(a[i]), name="b")])

def double(): return scaled(2.0)
def not_a_number(): return scaled(float("nan"))
def crash(): os.kill(os.getpid(), signal.SIGSEGV)
def hang(): time.sleep(3600)
def broken(): raise KeyError("no such layer")
def twice(a): return a * 2
def thrice(a): return a * 3
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    (folder / "kernels.py").write_text(KERNELS)
    return folder


@pytest.fixture(scope="module")
def fleet(open_fleet, sshd, folder):
    off = sshd.entry()
    off["ssh"]["port"] = free_port()
    odd = "a b'c\"$(touch injected)`id`;*"
    return open_fleet(
        here={
            "local": True,
            "workdir": str(folder / "here"),
            "pool": "pcs",
            "env": {"PLACED_FILE": str(folder / "placed")},
        },
        x86=sshd.entry(workdir=str(folder / odd), env={"PID_FILE": str(folder / f"{odd}.pids")}, pool="pcs"),
        arm=sshd.entry(workdir=str(folder / "arm"), **lab.emulated_arm()),
        off=off,
        pi=sshd.entry(workdir=str(folder / "pi"), env={"PATH": str(folder / "firmware")}),
        one=sshd.entry(cores=[0], workdir=str(folder / "one")),
        typo={"local": True, "target": "llvm -mcpu=skylak", "workdir": str(folder / "here")},
    )


def run(fleet, folder, devices, options=QUICK, timeout=None, schedules=(), **workloads):
    suite = write(folder / "suite.yaml", workloads=workloads)
    return fleet.run(suite, devices, options=options, timeout=timeout, schedules=schedules).results


def python(function, reference=None):
    return {"python": f"kernels.py:{function}"} | (
        {"reference": f"kernels.py:{reference}"} if reference else {}
    )


def test_three_kinds_of_device_are_verified_and_a_repeat_compiles_and_sends_nothing(fleet, folder):
    conv = {"op": "conv2d", "in_channels": 5, "out_channels": 19, "height": 9, "width": 11}
    first = run(fleet, folder, ["here", "x86", "arm"], mm=SMALL_MATMUL, conv=conv)
    assert [(r.status, r.verified) for r in first] == [("ok", True)] * 6
    assert all(r.bytes_sent > 0 and r.median_seconds > 0 and r.niceness == 0 for r in first)
    assert [r.emulated for r in first] == [False] * 4 + [True] * 2
    assert (first[-1].target["mtriple"], first[-1].target["mcpu"]) == ("aarch64-linux-gnu", "cortex-a76")
    assert first[0].target["mcpu"] != "generic"

    again = run(fleet, folder, ["here", "x86", "arm"], mm=SMALL_MATMUL, conv=conv)
    assert [(r.status, r.build_cached, r.bytes_sent) for r in again] == [("ok", True, 0)] * 6
    assert not list(folder.rglob("injected"))


def test_devices_with_one_target_share_one_compile(fleet, folder):
    # The factor makes it new to the cache, which outlasts a test session.
    (folder / "fresh.py").write_text(KERNELS.replace("2.0", f"{secrets.randbelow(2**22)}.0"))
    results = run(fleet, folder, "pool=pcs", fresh={"python": "fresh.py:double"})
    assert sorted(r.build_cached for r in results) == [False, True]


def test_a_network_is_verified_against_onnxruntime(fleet, folder):
    (result,) = run(fleet, folder, "here", net={"model": "resnet18", "image_size": 32})
    assert (result.status, result.verified, result.reference) == ("ok", True, "onnxruntime")


def test_a_kernel_that_exits_is_named(fleet, folder):
    (result,) = run(fleet, folder, "x86", a=kernel("quits"))
    assert (result.status, "called exit(0)" in result.error) == ("crashed", True)


def test_a_crash_names_its_signal_and_costs_one_job(fleet, folder):
    segfault, aborts, after = run(
        fleet, folder, "x86,here", a=kernel("segfault"), b=kernel("aborts"), c=kernel("chatty")
    )[3:]
    assert (segfault.status, aborts.status, after.status) == ("crashed", "crashed", "ok")
    assert "SIGSEGV" in segfault.error and "about to touch nothing" in segfault.error
    assert "SIGABRT" in aborts.error
    assert segfault.median_seconds is None
    assert (after.verified, after.max_abs_error) == (False, None)


def test_a_hang_times_out_and_leaves_no_process(fleet, folder):
    hang, after = run(fleet, folder, "x86", timeout=2, a=kernel("hang"), b=kernel("nothing"))
    assert (hang.status, after.status) == ("timeout", "ok")
    assert "2 s" in hang.error
    (pids,) = folder.glob("*.pids")
    assert [lab.gone(int(pid)) for pid in pids.read_text().split()] == [True, True]


def test_wrong_numbers_get_no_timing(fleet, folder):
    right, wrong, nan = run(
        fleet,
        folder,
        "here",
        a=python("double", "twice"),
        b=python("double", "thrice"),
        c=python("not_a_number", "twice"),
    )
    assert (right.status, right.max_abs_error) == ("ok", 0)
    for result in (wrong, nan):
        assert (result.status, result.verified, result.samples_seconds) == ("wrong_result", False, ())
        assert "tolerance" in result.error


def test_a_kernel_that_writes_nothing_does_not_pass_for_zeros(fleet, folder):
    (folder / "zeros.py").write_text("def zeros(a): return a * 0")
    idle = kernel("nothing") | {"args": [{"shape": [4]}] * 2, "reference": "zeros.py:zeros"}
    assert run(fleet, folder, "here", idle=idle)[0].status == "wrong_result"


def test_a_device_that_is_off_names_the_step_and_holds_up_no_other(fleet, folder):
    here, off = run(fleet, folder, "here,off", mm=SMALL_MATMUL)
    assert (here.status, off.status) == ("ok", "unreachable")
    assert off.error.startswith("connect: ")


@pytest.mark.faults
def test_waiting_is_not_running(fleet, folder):
    suite = write(folder / "second.yaml", workloads={"second": kernel("second")})
    results = []
    threads = [
        threading.Thread(
            target=lambda: results.extend(fleet.run(suite, "here", options=QUICK, timeout=3).results)
        )
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [result.status for result in results] == ["ok"] * 4
    assert all(result.median_seconds >= 1 for result in results)


def test_an_empty_kernel_is_timed_in_capped_batches(fleet, folder):
    (result,) = run(fleet, folder, "here", empty=kernel("nothing"))
    assert 1 < result.processes[0].calls_per_sample <= 256


def test_a_library_for_another_architecture_is_refused_before_upload(fleet, folder):
    (result,) = run(fleet, folder, "arm", foreign=kernel("nothing", "x86_64"))
    assert (result.status, result.bytes_sent) == ("unsupported", 0)


def test_a_compiler_that_crashes_or_hangs_fails_that_workload_alone(fleet, folder):
    run(fleet, folder, "here", mm=SMALL_MATMUL)
    options = replace(QUICK, build_timeout_seconds=3)
    crash, hang, broken, fine = run(
        fleet,
        folder,
        "here",
        options,
        a=python("crash"),
        b=python("hang"),
        c=python("broken"),
        mm=SMALL_MATMUL,
    )
    assert [r.status for r in (crash, hang, broken, fine)] == ["build_failed"] * 3 + ["ok"]
    assert "SIGSEGV" in crash.error and "within 3 s" in hang.error and "no such layer" in broken.error


def test_bad_input_is_refused_before_any_job(fleet, folder):
    with farm.Store() as store:
        before = len(store.runs(1000))
        with pytest.raises(farm.InputError, match=r'lab.yaml:\d+: device "typo".*did you mean "skylake"'):
            run(fleet, folder, "here,typo", mm=SMALL_MATMUL)
        (folder / "model.onnx").write_text("not a model")
        with pytest.raises(farm.InputError, match=r"model\.onnx"):
            fleet.run(folder / "model.onnx", "here")
        assert len(store.runs(1000)) == before


def test_damaged_and_wiped_files_are_sent_again(fleet, folder):
    (first,) = run(fleet, folder, "one", mm=SMALL_MATMUL)
    (library,) = (folder / "one").rglob("library.so")
    library.write_bytes(bytes(library.stat().st_size))
    (damaged,) = run(fleet, folder, "one", mm=SMALL_MATMUL)
    assert (damaged.status, damaged.bytes_sent) == ("ok", library.stat().st_size)
    shutil.rmtree(folder / "one")
    (wiped,) = run(
        fleet, folder, "one", options=replace(QUICK, sampling=Sampling(0, 1e9, 3, 3)), mm=SMALL_MATMUL
    )
    assert (wiped.status, wiped.bytes_sent, wiped.threads, wiped.cores) == ("ok", first.bytes_sent, 1, (0,))


def test_variants_are_interleaved_in_fresh_processes(fleet, folder):
    options = replace(QUICK, sampling=Sampling(0, 1e9, 3, 3))
    naive, default = run(fleet, folder, "here", options, schedules=["naive", "default"], mm=SMALL_MATMUL)
    order = sorted((p.started_at, p.turn, r.schedule) for r in (naive, default) for p in r.processes)
    assert [turn for _, turn, _ in order] == [0, 0, 1, 1, 2, 2]
    assert [schedule for *_, schedule in order[::2]] == ["naive", "default", "naive"]
    assert naive.stopped is Stopped.PROCESSES
    assert all(p.before.memory_total_bytes and p.after.uptime_seconds for p in naive.processes)


def test_sampling_stops_once_it_is_precise(fleet, folder):
    options = replace(QUICK, sampling=Sampling(precision=0.9, budget_seconds=1e9))
    (result,) = run(fleet, folder, "here", options, nap=kernel("nap"))
    assert result.stopped is Stopped.PRECISE
    assert result.median_seconds >= 0.02


def test_cold_cache_times_single_calls(fleet, folder):
    options = replace(QUICK, sampling=replace(QUICK.sampling, cold_cache=True))
    (result,) = run(fleet, folder, "here", options, mm=SMALL_MATMUL)
    assert (result.status, result.cold_cache, result.processes[0].calls_per_sample) == ("ok", True, 1)


def test_ctrl_c_keeps_what_finished_and_resume_does_the_rest(fleet, folder):
    suite = write(folder / "slow.yaml", workloads={"quick": kernel("nothing"), "slow": kernel("second")})

    def interrupt(progress):
        if progress.done:
            raise KeyboardInterrupt

    with pytest.raises(farm.Interrupted) as caught:
        fleet.run(suite, "here", options=QUICK, on_progress=interrupt)
    stopped = caught.value.run
    assert (stopped.state, [r.status for r in stopped.results]) == ("cancelled", ["ok", "cancelled"])
    resumed = fleet.resume(stopped.id)
    assert resumed.ok and resumed.results[0] == stopped.results[0]


def test_a_lease_is_a_stock_session(fleet):
    with fleet.lease("pool=pcs") as remote:
        remote.upload(str(lab.kernel_library()))
        assert remote.load_module("kernels.so")["nothing"]() is None
        assert [d.holder is not None for d in fleet.status().devices if d.pool].count(True) == 1
    with pytest.raises(farm.InputError, match='did you mean "here"'), fleet.lease("hear"):
        pass


def test_check_stops_at_the_first_failing_step(fleet):
    arm, off = fleet.check("arm,off")
    assert [step.name for step in arm.steps if step.passed] == [
        "reach",
        "login",
        "runtime",
        "compile",
        "run",
        "verify",
        "telemetry",
    ]
    assert [(step.name, step.passed) for step in off.steps] == [("reach", False)]


def test_profile_covers_every_operator(fleet, folder):
    suite = write(folder / "net.yaml", workloads={"net": {"model": "resnet18", "image_size": 32}})
    (profile,) = fleet.profile(suite, "here")
    assert profile.error is None and profile.verified
    assert sum(time.kernel.calls for time in profile.kernels) >= 21  # 20 convolutions and the classifier.
    assert all(time.seconds > 0 and time.kernel.rule for time in profile.kernels)


def test_an_artifact_that_leaves_the_cache_mid_run_is_built_again(fleet, folder):
    suite = write(folder / "odd.yaml", workloads={"mm": SMALL_MATMUL | {"k": 13}})
    removed = []

    def empty_the_cache(progress):
        if not removed and "process" in progress.activities.get("here", ""):
            (workload,) = farm.load_workloads([suite]).workloads
            platform = next(d for d in fleet.status().devices if d.name == "here").facts.platform
            removed.append(cache.lookup(BuildRequest(workload, Variant(), platform)).folder)
            removed[0].rename(folder / "evicted")

    options = replace(QUICK, sampling=Sampling(0, 1e9, 20, 20))
    assert fleet.run(suite, "here", options=options, on_progress=empty_the_cache).ok
    assert removed[0].exists()


@pytest.mark.parametrize("function", ["placed", "slowly_placed"])
def test_each_thread_is_pinned_to_a_core_of_its_own_in_every_process(fleet, folder, function):
    """The kernel notes its threads' cores in each call, and the last call of a process is a timed one."""
    (folder / "placed").write_text("")
    options = replace(QUICK, sampling=Sampling(0, 1e9, 2, 2))
    (result,) = run(fleet, folder, "here", options, placed=kernel(function))
    last = {}
    for line in (folder / "placed").read_text().splitlines():
        process, task, *cores = map(int, line.split())
        last.setdefault(process, {})[task] = cores
    assert [sorted(tasks.values()) for tasks in last.values()] == [[[core] for core in result.cores]] * 2


def test_a_round_of_lone_threads_shares_a_core_but_a_kernel_that_starts_threads_keeps_all(fleet, folder):
    (folder / "placed").unlink(missing_ok=True)
    first, *_ = run(fleet, folder, "here", a=kernel("alone"), b=kernel("alone"), c=kernel("starts_a_thread"))
    last_calls = {line.split()[0]: line.split()[2:] for line in (folder / "placed").read_text().splitlines()}
    a, b, c = last_calls.values()
    assert a == b and len(a) == 1 and c == list(map(str, first.cores))


def test_a_hot_device_is_waited_for_and_throttled_processes_are_retaken(fleet, folder):
    """A stand-in for a Raspberry Pi's firmware, which reports heat for its first few polls."""
    (folder / "firmware").mkdir()
    (program := folder / "firmware/vcgencmd").write_text(
        f"""#!/bin/sh
        [ "$1" = get_throttled ] || exit 1
        read -r left <{folder}/hot-polls
        echo $((left - 1)) >{folder}/hot-polls
        [ "$left" -gt 0 ] && echo throttled=0x8000c || echo throttled=0x0"""
    )
    program.chmod(0o755)
    (folder / "hot-polls").write_text("0\n")
    run(fleet, folder, "pi", nothing=kernel("nothing"))

    (folder / "hot-polls").write_text("3\n")
    (cooled,) = run(fleet, folder, "pi", nothing=kernel("nothing"))
    assert (cooled.status, cooled.retaken) == ("ok", 1) and cooled.cooled_seconds > 0
    assert not cooled.processes[0].after.throttled

    (folder / "hot-polls").write_text("1000\n")
    (hot,) = run(fleet, folder, "pi", replace(QUICK, cool_down_seconds=0.2), nothing=kernel("nothing"))
    assert (hot.status, hot.retaken, hot.processes[0].after.throttled) == ("ok", 3, True)
    assert any("throttled" in warning for warning in hot.warnings)


def test_tensors_larger_than_the_device_are_refused_with_both_sizes():
    platform = Platform({"kind": "llvm"}, "aarch64")
    artifact = Artifact("key", Path(), Bundle(()), "model", "main", (), memory_bytes=3 * 2**30)
    refuse_oversized(artifact, Facts(platform, "Cortex-A72", memory_bytes=4 * 2**30))
    with pytest.raises(OutOfMemory, match="need 3,072 MiB, but the device has 1,024 MiB"):
        refuse_oversized(artifact, Facts(platform, "Cortex-A72", memory_bytes=2**30))


@pytest.mark.parametrize(
    ("workload", "message"),
    [
        ({"op": "matmul", "dtype": "int8"}, 'no dtype "int8"'),
        ({"op": "conv2d", "kernel": 5, "algorithm": "winograd"}, "winograd needs kernel 3"),
    ],
)
def test_an_impossible_built_in_workload_is_refused_before_any_job(fleet, folder, workload, message):
    with pytest.raises(farm.InputError, match=message):
        fleet.run(write(folder / "impossible.yaml", workloads={"w": workload}), "here")


def test_a_python_kernel_that_takes_a_root_is_verified(fleet, folder):
    (result,) = run(fleet, folder, "here", root=python("root"))
    assert result.verified
