"""Unmodified TVM programs against `farm serve`, and the farm against theirs."""

import subprocess
import sys

import numpy as np
import pytest
import tvm
from tvm import rpc, te
from tvm.s_tir import meta_schedule as ms

import farm
from tests.compiler import onnx_models
from tests.support import lab, stock
from tests.support.lab import QUICK, SMALL_MATMUL, Serve, kernel, until, write
from tests.support.programs import need

TOKEN = "a1b2c3d4e5f6"
TARGET = {"kind": "llvm", "num-cores": 1}


@pytest.fixture(scope="module")
def served(sshd, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    need("c++", "g++")
    devices = {"here": {"local": True, "workdir": str(folder), "pool": "pcs"}, "bare": sshd.entry(pool="pcs")}
    with Serve(write(folder / "lab.yaml", devices=devices), FARM_TOKEN=TOKEN) as started:
        for name in devices:
            started.wait_for(name, "idle")
        yield started


def add(amount):
    a = te.placeholder((8,), "float32", name="a")
    function = te.create_prim_func([a, te.compute((8,), lambda i: a[i] + amount, name="b")])
    return tvm.IRModule({"main": function})


def run_add(remote, path):
    remote.upload(str(path))
    a, b = (tvm.runtime.tensor(np.zeros(8, "float32"), remote.cpu()) for _ in range(2))
    remote.load_module(path.name)["main"](a, b)
    return b.numpy().tolist()


def trial(served, key, path):
    config = ms.runner.RPCConfig(*served.tracker, f"{TOKEN}/{key}", session_timeout_sec=60)
    evaluator = ms.runner.EvaluatorConfig(number=1, repeat=2, min_repeat_ms=0)
    arguments = [ms.arg_info.TensorInfo("float32", [8])] * 2
    runner = ms.runner.RPCRunner(config, evaluator)
    (future,) = runner.run([ms.runner.RunnerInput(path, "cpu", arguments)])
    return future.result()


@pytest.mark.parametrize("key", ["bare", "pcs"])
def test_a_client_leases_by_name_or_pool_and_a_second_upload_replaces_the_first(served, key, tmp_path):
    remote = rpc.connect_tracker(*served.tracker).request(f"{TOKEN}/{key}", priority=2, session_timeout=60)
    for amount in (1.0, 2.0):
        tvm.compile(add(amount), TARGET).export_library(tmp_path / "add.so")
        assert run_add(remote, tmp_path / "add.so") == [amount] * 8


def test_a_crash_and_a_time_out_reach_the_client_as_readable_errors(served):
    tracker = rpc.connect_tracker(*served.tracker)
    for function, message in (("segfault", "SIGSEGV"), ("hang", "lease's 2 s are over")):
        remote = tracker.request(f"{TOKEN}/bare", session_timeout=2)
        remote.upload(str(lab.kernel_library()))
        with pytest.raises(Exception, match=message):
            remote.load_module("kernels.so")[function]()
    with pytest.raises(RuntimeError, match='did you mean "bare"'):
        tracker.request(f"{TOKEN}/bar")


def test_the_query_program_lists_names_and_pools(served):
    host, port = served.tracker
    query = [sys.executable, "-m", "tvm.exec.query_rpc_tracker", "--host", host, "--port", str(port)]
    rows = [line.split() for line in subprocess.check_output(query, text=True).splitlines()]
    assert {row[0]: row[1] for row in rows if len(row) == 4} == {
        "key": "total",
        "bare": "1",
        "here": "1",
        "pcs": "2",
    }


def test_a_client_downloads_what_the_device_linked(served, tmp_path):
    remote = rpc.connect_tracker(*served.tracker).request(f"{TOKEN}/here", session_timeout=60)
    tvm.compile(add(3.0), TARGET).export_library(tmp_path / "add.tar")
    remote.upload(str(tmp_path / "add.tar"))
    (tmp_path / "linked.so").write_bytes(remote.download_linked_module("add.tar"))
    assert run_add(remote, tmp_path / "linked.so") == [3.0] * 8


def test_metaschedules_tar_is_linked_on_the_device_or_points_to_the_exporter(served):
    path = ms.builder.local_builder.default_export(tvm.tirx.build(add(1.0), TARGET))
    linked = trial(served, "here", path)
    assert linked.error_msg is None and len(linked.run_secs) == 2
    assert "LocalBuilder(f_export=farm.exporter(target))" in trial(served, "bare", path).error_msg


@pytest.mark.slow
def test_metaschedules_builder_with_our_exporter_needs_no_compiler_on_the_device(served):
    target = tvm.target.Target(TARGET)
    builder = ms.builder.LocalBuilder(max_workers=1, timeout_sec=300, f_export=farm.exporter(target))
    (built,) = builder.build([ms.builder.BuilderInput(add(1.0), target)])
    assert built.error_msg is None
    assert len(trial(served, "bare", built.artifact_path).run_secs) == 2


def test_a_stock_server_registers_and_is_handed_out(served, tmp_path):
    tracker = rpc.connect_tracker(*served.tracker)
    tvm.compile(add(3.0), TARGET).export_library(tmp_path / "add.so")
    with stock.server(f"{TOKEN}/devkit", served.tracker[1]):
        for _ in range(2):
            until(lambda: tracker.summary()["queue_info"].get("devkit", {}).get("free"))
            assert run_add(tracker.request(f"{TOKEN}/devkit"), tmp_path / "add.so") == [3.0] * 8
    until(lambda: "devkit" not in tracker.summary()["queue_info"])


@pytest.mark.slow
def test_a_stock_server_is_profiled_by_layer(open_fleet, tmp_path):
    with stock.server("kit") as (port, _):
        fleet = open_fleet(
            direct={"rpc": {"host": "127.0.0.1", "port": port, "key": "kit"}, "target": "llvm"}
        )
        (found,) = fleet.profile(onnx_models.blocks(tmp_path / "m.onnx", [64, 64]))
    assert found.error is None and len(found.layers) == 4 and all(layer.of_peak for layer in found.layers)


@pytest.mark.slow
def test_other_peoples_servers_and_trackers_take_part_in_runs(open_fleet, tmp_path):
    with stock.tracker() as (tracker, _), stock.server("pi", tracker), stock.server("kit") as (port, _):
        until(lambda: rpc.connect_tracker("127.0.0.1", tracker).summary()["server_info"])
        fleet = open_fleet(
            direct={"rpc": {"host": "127.0.0.1", "port": port, "key": "kit"}, "target": "llvm"},
            tracked={"tracker": {"host": "127.0.0.1", "port": tracker, "key": "pi"}, "target": "llvm"},
            absent={"tracker": {"host": "127.0.0.1", "port": tracker, "key": "pie"}, "target": "llvm"},
        )
        workloads = {"mm": SMALL_MATMUL, "net": {"model": "resnet18", "image_size": 32}}
        results = fleet.run(write(tmp_path / "suite.yaml", workloads=workloads), options=QUICK).results
        assert [(r.status, r.verified) for r in results] == [("ok", True)] * 4 + [("unreachable", False)] * 2
        assert all(result.bytes_sent for result in results[:4])
        assert "its keys are: pi" in results[-1].error

        three = {"args": [{"shape": [64]}] * 3}
        keeping = {name: kernel(name) | three for name in ("add_after_a_slow_start", "add_and_keep")}
        suite = write(tmp_path / "keeping.yaml", workloads=keeping)
        honest, keeps = fleet.run(suite, "direct", options=QUICK).results
        assert honest.error is None and keeps.error.startswith("it reuses an earlier call's work")

        crash = write(tmp_path / "crash.yaml", workloads={"crash": kernel("segfault")})
        assert fleet.run(crash, "direct", options=QUICK).results[0].status == "crashed"
