"""`farm serve` and the commands around it, each a real process."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
import yaml

from tests.support import lab
from tests.support.lab import SMALL_MATMUL, Serve, cli, cli_json, gone, kernel, until, write
from tests.support.prometheus import check_metrics, prometheus
from tests.support.sshd import Sshd


@pytest.fixture(scope="module")
def board(tmp_path_factory):
    with Sshd(tmp_path_factory.mktemp("board")) as server:
        yield server


@pytest.fixture(scope="module")
def served(board, serve_devices):
    here = {
        "local": True,
        "workdir": str(board.folder / "here"),
        "env": {"PID_FILE": str(board.folder / "pids")},
    }
    started = serve_devices(here=here, board=board.entry(pool="boards"))
    started.wait_for("board", "idle")
    return started


@contextlib.contextmanager
def background(served, tmp_path, *arguments, **workloads):
    suite = write(tmp_path / "suite.yaml", workloads=workloads)
    command = lab.command("run", suite, "--json", *arguments)
    with subprocess.Popen(command, env=served.env, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def outcome(process):
    output, _ = process.communicate(timeout=300)
    return process.returncode, [result["status"] for result in json.loads(output)["results"]]


def actor(served, name):
    return until(lambda: next((p for p in served.processes() if title(p).startswith(f"ray::{name}")), None))


def title(process):
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def test_a_run_joins_and_prometheus_answers_for_it(served, tmp_path):
    suite = write(tmp_path / "suite.yaml", workloads={"mm": SMALL_MATMUL})
    done = cli("run", "-i", served.inventory, suite, "--processes", "2", "--json", env=served.env)
    assert "Joined the running farm" in done.stderr
    medians = {r["device"]: r["median_seconds"] for r in json.loads(done.stdout)["results"]}
    with prometheus(served.http_port) as server:
        found = server.wait_for('farm_benchmark_latency_seconds{workload="mm"}')
        assert {labels["device"]: value for labels, value in found} == pytest.approx(medians)
        assert server.wait_for("sum(farm_device_up) == 2")
        assert server.wait_for("farm_lease_wait_seconds_count >= 4")
        assert server.wait_for('farm_device_busy_seconds_total{device="board"} > 0')
    check_metrics(served.get("/metrics"))
    check_metrics(cli("metrics", env=served.env).stdout.encode())
    assert [d["state"] for d in cli_json("devices", env=served.env)["devices"]] == ["idle", "idle"]


SIZED_BY_THE_CALLER = """
import os
from tvm import te
from only_on_the_callers_path import SIZE

def build():
    a, k = te.placeholder((SIZE,), name="a"), te.reduce_axis((0, int(os.environ["TERMS"])))
    return te.create_prim_func([a, te.compute((SIZE,), lambda i: te.sum(a[(i + k) % SIZE], k))])
"""


def test_a_joined_run_builds_in_its_own_environment_and_is_gated(served, tmp_path):
    (tmp_path / "path").mkdir()
    (tmp_path / "path/only_on_the_callers_path.py").write_text("SIZE = 4096")
    (tmp_path / "k.py").write_text(SIZED_BY_THE_CALLER)
    run = ("run", write(tmp_path / "suite.yaml", workloads={"sums": {"python": "k.py:build"}}), "-d", "board")
    path = os.pathsep.join(filter(None, [str(tmp_path / "path"), os.environ.get("PYTHONPATH")]))
    env = served.env | {"PYTHONPATH": path}
    cli(*run, "--label", "main", "--processes", "1", "--commit", "old", env=env | {"TERMS": "2"}, fresh=True)
    gated = (*run, "--against", "main", "--fail-on-regression", "3")
    done = cli(*gated, env=env | {"TERMS": "512"}, status=1, fresh=True)
    assert "Joined the running farm" in done.stderr and "regression: board / sums / TVM is" in done.stderr
    new, kept = cli_json("show", env=env)["results"]
    assert (new["verified"], kept["verified"], kept["commit"]) == (True, True, "old")


EDIT_AND_RUN = """
import pathlib, sys, farm
lab = pathlib.Path(sys.argv[1])
before = lab.read_text()
try:
    lab.write_text(before.replace("local: true", "local: true\\n    threads: 1"))
    with farm.connect(lab) as fleet:
        options = farm.RunOptions(sampling=farm.Sampling(min_processes=1, max_processes=1))
        (result,) = fleet.run(sys.argv[2], "here", options=options).results
finally:
    lab.write_text(before)
print(fleet.joined, result.status, result.threads, {"ray", "tvm", "onnx"} & sys.modules.keys())
"""


def test_a_run_straight_after_an_edit_follows_it_and_imports_nothing_slow(served, tmp_path):
    suite = write(tmp_path / "suite.yaml", workloads={"mm": SMALL_MATMUL})
    command = [sys.executable, "-c", EDIT_AND_RUN, served.inventory, suite]
    assert subprocess.check_output(command, env=served.env, text=True) == "True ok 1 set()\n"


def test_a_second_serve_is_refused(served):
    assert "another `farm serve`" in cli("serve", env=served.env, status=2).stderr


def test_an_exposed_tracker_needs_a_token(monkeypatch):
    monkeypatch.delenv("FARM_TOKEN", raising=False)
    assert "FARM_TOKEN" in cli("serve", "--tracker", "0.0.0.0:0", status=2).stderr


def test_drain_and_undrain(served, tmp_path):
    cli("drain", "boards", env=served.env)
    served.wait_for("board", "drained")
    suite = write(tmp_path / "suite.yaml", workloads={"nothing": kernel("nothing")})
    results = cli_json("run", suite, "--processes", "1", env=served.env)["results"]
    assert [result["device"] for result in results] == ["here"]
    cli("undrain", "board", env=served.env)
    served.wait_for("board", "idle")
    assert "board: drained -> idle: undrained" in served.log()


def test_cancel_ends_a_hung_kernel_and_its_run(served, board, tmp_path):
    pids = board.folder / "pids"
    with background(
        served, tmp_path, "-d", "here", "--label", "stuck", "--timeout", "60", hang=kernel("hang")
    ) as run:
        until(lambda: pids.exists() and pids.read_text())
        assert "still running" in cli("resume", "stuck", env=served.env, status=2).stderr
        coordinator = actor(served, "Coordinator")
        coordinator.suspend()
        with subprocess.Popen(lab.command("cancel", "stuck"), env=served.env) as cancelling:
            # The wish must outlast the Coordinator that never saw it.
            until(lambda: list(served.inventory.parent.rglob("*.cancel")))
            coordinator.kill()
        assert cancelling.returncode == 0
        assert outcome(run) == (1, ["cancelled"])
    until(lambda: all(gone(int(pid)) for pid in pids.read_text().split()), 30)


@pytest.mark.faults
def test_an_edit_takes_effect_beside_a_run_and_a_bad_edit_is_reported(served, tmp_path):
    original = served.inventory.read_text()
    devices = yaml.safe_load(original)["devices"]
    with background(served, tmp_path, "-d", "board", "--processes", "12", nap=kernel("nap")) as run:
        served.wait_for("board", "busy")
        write(served.inventory, devices={"here": devices["here"], "extra": devices["here"]})
        served.wait_for("extra", "idle")
        assert outcome(run) == (0, ["ok"])
    until(lambda: "board" not in served.devices())
    assert b'device="board"' not in served.get("/metrics")

    served.inventory.write_text(original.replace("pool:", "poool:"))
    until(lambda: 'did you mean "pool"' in served.log())
    assert list(served.devices()) == ["here", "extra"]
    listed = cli("devices", "-i", served.inventory, "-d", "extra", env=served.env)
    assert "extra" in listed.stdout and "the old one stays" in listed.stderr
    served.inventory.write_text(original)
    served.wait_for("board", "idle")


JOINED = """
import pathlib, sys, farm
with farm.connect() as first, farm.connect() as second:
    assert first.joined and second.joined
with farm.connect() as third:
    assert third.joined
    farm.tune(third, sys.argv[1], "here", trials=9999, on_progress=lambda at: at.done and print(flush=True))
"""


@pytest.mark.faults
def test_a_joined_tuning_outlasts_its_devices_entry_and_ends_with_the_server(tmp_path):
    here = {"local": True, "workdir": str(tmp_path)}
    suite = write(tmp_path / "suite.yaml", workloads={"mm": SMALL_MATMUL | {"m": 128, "k": 128}})
    with Serve(write(tmp_path / "lab.yaml", devices={"here": here})) as served:
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", JOINED, suite], env=served.env, **streams) as tuning:
            try:
                assert tuning.stdout.readline(), tuning.stderr.read()
                write(served.inventory, devices={"other": here})
                served.wait_for("other", "idle")
                busy = served.devices()["here"]["busy_seconds"]
                until(lambda: served.devices()["here"]["busy_seconds"] > busy + 0.5)
                loaded = psutil.Process(served.process.pid).memory_maps()
                assert not [each.path for each in loaded if "libtvm" in each.path]
                served.stop()
                assert "has stopped" in tuning.communicate(timeout=120)[1]
            finally:
                tuning.kill()


def test_a_job_is_retried_when_its_device_reboots(served, board, tmp_path):
    with background(served, tmp_path, "-d", "board", "--processes", "10", nap=kernel("nap")) as run:
        served.wait_for("board", "busy")
        board.stop()
        served.wait_for("board", "down")
        (board.home / ".cache").rename(tmp_path / "lost")
        board.start()
        assert outcome(run) == (0, ["ok"])


def test_a_device_that_stays_away_is_unreachable_and_resume_completes_the_run(served, board, tmp_path):
    arguments = ("--processes", "4", "--reconnect", "1", "--label", "cut")
    with background(served, tmp_path, *arguments, nap=kernel("nap")) as run:
        served.wait_for("board", "busy")
        board.stop()
        assert outcome(run) == (1, ["ok", "unreachable"])
    before = cli_json("show", "cut", env=served.env)["results"]
    board.start()
    after = cli_json("resume", "cut", env=served.env)["results"]
    assert after[0] == before[0] and after[1]["status"] == "ok"


@pytest.mark.parametrize(
    "harm", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.faults)], ids=["killed", "frozen"]
)
def test_every_actor_is_restarted_and_the_run_completes_with_each_result_once(served, tmp_path, harm):
    names = ["Runner", "Host", "Tracker", "Coordinator"]
    naps = {f"nap{n}": kernel("nap") for n in range(3)}
    with background(served, tmp_path, "-d", "board", "--processes", "8", **naps) as run:
        served.wait_for("board", "busy")
        victims = [actor(served, name) for name in names]
        for victim in victims:
            victim.send_signal(harm)
        assert outcome(run) == (0, ["ok"] * 3)
    until(lambda: all(gone(victim.pid) for victim in victims))
    until(lambda: all(actor(served, name) not in victims for name in names))
    assert served.wait_for("board", "idle")
    assert json.loads(served.get("/api/devices"))["trackers"][""]["port"] == served.tracker[1]


@pytest.mark.faults
def test_suites_run_on_an_interval_and_sigterm_stops_everything(tmp_path):
    inventory = write(tmp_path / "lab.yaml", devices={"here": {"local": True, "workdir": str(tmp_path)}})
    suite = write(tmp_path / "suite.yaml", workloads={"nap": kernel("nap")})
    with Serve(inventory, "--run", suite, "--every", "1s") as served:
        until(lambda: served.log().count("1 of 1 jobs ok") >= 2, 120)
        served.wait_for("here", "busy")
        processes = served.processes()
        assert served.stop() == 0
    until(lambda: all(gone(process.pid) for process in processes), 10)
    runs = cli_json("runs", env=served.env)["runs"]
    assert {run["label"] for run in runs} == {"scheduled"} and "running" not in {run["state"] for run in runs}
    assert "Traceback" not in served.log()


@pytest.mark.faults
def test_serve_exits_when_ray_dies(tmp_path):
    inventory = write(tmp_path / "lab.yaml", devices={"here": {"local": True, "workdir": str(tmp_path)}})
    with Serve(inventory) as served:
        next(process for process in served.processes() if process.name() == "raylet").kill()
        assert served.process.wait(200) == 1
    assert "Ray has stopped answering" in served.log()
