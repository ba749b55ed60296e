"""Devices that fail and heal, under a real tracker and gateway but without Ray."""

import signal
import struct
import threading
import time
from dataclasses import replace

import psutil
import pytest

from farm.core.errors import Unreachable
from farm.core.lab.device import Device, RpcServer
from farm.core.system.locks import compiling
from farm.devices.health import Health, Policy
from farm.leasing import client, foreign, rpc
from farm.leasing.queue import Grant
from farm.toolchain import wheels
from tests.support import namespace, stock
from tests.support.bench import EAGER, Bench, begin_session, connect, is_waiting, packet
from tests.support.lab import gone, until
from tests.support.sshd import Sshd, free_port


@pytest.fixture
def server(tmp_path):
    with Sshd(tmp_path / "sshd") as started:
        yield started


def holder_pid():
    with open("/tmp/tvm-farm.lock") as file:  # noqa: PTH123
        return int(file.read().split()[0])


def test_a_rebooted_device_comes_back_and_each_change_is_logged(server):
    with Bench(Device("pi", server.address)) as bench:
        with bench.lease("pi") as connection:
            server.stop()
            assert b"link" in packet(connection)[1]
        until(lambda: "refused the connection" in (bench.status("pi").reason or ""))
        with pytest.raises(client.Refused, match=r"pi is down \(connect: "):
            bench.request("pi")
        (server.home / ".cache").rename(server.home / "wiped")
        server.start()
        bench.wait_for("pi", "idle")
        with bench.lease("pi"):
            pass
        assert "pi: idle -> down: link" in "\n".join(bench.group.events)
        assert bench.group.events[-1] == "pi: down -> idle: its check passed"


@pytest.mark.faults
def test_a_silent_link_takes_the_device_down_and_its_stale_lease_is_ended_first(tmp_path):
    with (
        namespace.joined() as (near, far),
        Sshd(tmp_path / "sshd", host=far.host, prefix=far.prefix) as server,
        namespace.entered(near),
        Bench(Device("pi", server.address)) as bench,
    ):
        with bench.lease("pi") as connection:
            stale = psutil.Process(holder_pid())
            (stale_child,) = stale.children()
            far.silence()
            assert b"link" in packet(connection)[1]
            assert bench.status("pi").state == "down"
        # The device must not learn of the hang-up from the controller's repeated packets.
        stale.parent().suspend()
        assert stale_child.is_running()
        far.restore()
        bench.wait_for("pi", "idle")
        with bench.lease("pi"):
            assert gone(stale_child.pid) and holder_pid() != stale.pid


@pytest.mark.faults
def test_a_frozen_agent_cannot_keep_the_device(server):
    with Bench(Device("pi", server.address)) as bench:
        with bench.lease("pi", seconds=0.5) as connection:
            frozen = psutil.Process(holder_pid())
            frozen.suspend()
            assert b"RPCSessionTimeoutError" in packet(connection)[1]
        with bench.lease("pi"):
            until(lambda: gone(frozen.pid))


def test_health_is_an_rpc_call_not_a_live_connection(server):
    with Bench(Device("pi", server.address)) as bench:
        bench.wait_for("pi", "idle")
        monitor = bench.group.monitors["pi"]
        broken = server.folder / "broken"
        broken.mkdir()
        for name in ("libtvm_ffi.so", "libtvm_runtime.so"):
            (broken / name).write_text("not a library")
        bench.do(bench.group.set_devices, [replace(monitor.device, runtime_dir=str(broken))], ())
        until(lambda: bench.group.monitors.get("pi") not in (None, monitor))
        assert "runtime: " in bench.wait_for("pi", "down").reason
        for library in wheels.runtime_libraries(psutil.os.uname().machine):
            (broken / library.name).write_bytes(library.read_bytes())
        bench.wait_for("pi", "idle")


def test_repeated_failures_quarantine_and_power_cycle_but_bad_kernels_do_not(server, tmp_path):
    with Bench(Device("pi", server.address, power_cycle=f"echo cycled >>{tmp_path}/power")) as bench:
        for _ in range(EAGER.strikes + 1):
            with bench.lease("pi") as connection:
                psutil.Process(holder_pid()).children()[0].send_signal(signal.SIGSEGV)
                assert b"SIGSEGV" in packet(connection)[1]
        assert list(bench.group.events) == ["pi: starting -> idle: its check passed"]
        for _ in range(EAGER.strikes):
            bench.wait_for("pi", "idle")
            with bench.lease("pi") as connection:
                psutil.Process(holder_pid()).kill()
                packet(connection)
        until(lambda: bench.group.events[-1] == "pi: quarantined -> idle: its check passed")
        assert (tmp_path / "power").read_text() == "cycled\n"


def test_back_off_grows_and_only_a_long_curable_outage_cuts_the_power():
    health = Health(Policy(), can_power_cycle=True)
    assert [health.failed(0, False, Unreachable("connect", "no")).retry_seconds for _ in range(8)] == [
        0.5,
        1,
        2,
        4,
        8,
        16,
        30,
        30,
    ]
    for step in ("login", "disk", "gpu", "busy", "runtime"):
        assert not health.failed(100, False, Unreachable(step, "no")).power_cycle
    assert [health.failed(at, False, Unreachable("connect", "no")).power_cycle for at in (100, 200, 800)] == [
        True,
        False,
        True,
    ]


def test_a_device_that_may_be_up_keeps_its_power_and_a_refused_login_waits_a_minute():
    health = Health(Policy(outage_seconds=0), can_power_cycle=True)
    assert not health.failed(0, False, Unreachable("connect", "the jump host", may_be_up=True)).power_cycle
    for step in ("login", "host key"):
        assert health.failed(0, False, Unreachable(step, "no")).retry_seconds == 60


def test_two_farms_and_two_devices_of_one_machine_take_turns(server, tmp_path):
    relaxed = Device("relaxed", workdir=str(tmp_path), exclusive=False)
    with (
        Bench(Device("cpu", server.address), relaxed) as ours,
        Bench(Device("gpu", workdir=str(tmp_path))) as theirs,
    ):
        with ours.lease("cpu"):
            waiting = connect(theirs.request("gpu"), seconds=0.5)
            assert is_waiting(waiting)
            with ours.lease("relaxed"):
                pass
        with waiting:
            assert packet(waiting)[0] == 4  # An answer, for its deadline counts from its turn.


def test_a_compiler_waits_for_a_timing_and_cannot_starve_one(tmp_path):
    order = []

    def compile_later():
        with compiling(time.sleep):
            order.append("compiled")

    with Bench(Device("cpu", workdir=str(tmp_path))) as bench:
        with compiling(time.sleep):
            timing = connect(bench.request("cpu"))
            assert is_waiting(timing)
            later = threading.Thread(target=compile_later)
            later.start()
            later.join(0.3)
        with timing:
            assert packet(timing)[0] == 4
            later.join(0.3)
            order.append("timed")
        later.join()
    assert order == ["timed", "compiled"]


def test_a_changed_or_drained_device_finishes_its_lease_first(tmp_path):
    device = Device("pi", workdir=str(tmp_path))
    with Bench(device) as bench:
        with bench.lease("pi"):
            agent = holder_pid()
            bench.do(bench.group.set_devices, [replace(device, threads=1)], ())
            time.sleep(0.3)
            assert not gone(agent)
        with bench.lease("pi"):
            assert psutil.Process(holder_pid()).environ()["TVM_NUM_THREADS"] == "1"
            queued = bench.request_soon("pi")
            bench.do(bench.group.set_devices, [replace(device, threads=1)], {"pi": "by `farm drain`"})
            with pytest.raises(client.Refused, match="drained"):
                queued.result(30)
            assert bench.status("pi").state == "busy"
        assert bench.wait_for("pi", "drained").up


def test_a_drained_device_is_never_power_cycled(server, tmp_path):
    off = replace(server.address, port=free_port())
    device = Device("pi", off, power_cycle=f"echo cycled >>{tmp_path}/power")
    with Bench(policy=replace(EAGER, outage_seconds=0)) as bench:
        bench.do(bench.group.set_devices, [device], {"pi": "by `farm drain`"})
        time.sleep(1)
        assert not (tmp_path / "power").exists()
        bench.do(bench.group.set_devices, [device], {})
        until((tmp_path / "power").exists)


def test_a_client_that_dies_in_a_download_is_not_the_devices_fault(server, tmp_path):
    (tmp_path / "large").write_bytes(bytes(40_000_000))
    with Bench(Device("pi", server.address)) as bench:
        with bench.lease("pi") as connection:
            connection.sendall(rpc._packet(9, rpc._string_argument("tvm.rpc.server.download")))
            handle = packet(connection)[1][-8:]
            connection.sendall(rpc._packet(3, handle + rpc._string_argument(str(tmp_path / "large"))))
            assert struct.unpack("<Q", connection.recv(8))[0] > 40_000_000
            time.sleep(1)  # Every buffer on the way fills.
        with bench.lease("pi"):
            assert len(bench.group.events) == 1


def test_a_client_that_dies_waiting_for_the_machine_frees_its_device(tmp_path):
    with (
        Bench(*(Device(name, workdir=str(tmp_path)) for name in ("cpu", "gpu"))) as bench,
        bench.lease("cpu"),
    ):
        with connect(bench.request("gpu")) as waiting:
            assert is_waiting(waiting)
        bench.wait_for("gpu", "idle")


def test_someone_elses_server_with_a_client_is_busy_and_not_down(monkeypatch):
    monkeypatch.setattr(foreign, "ANSWER_SECONDS", 1.0)
    with stock.server("kit") as (port, _):
        other = connect(Grant("127.0.0.1", port, "kit"))
        with Bench(Device("kit", RpcServer("127.0.0.1", port, "kit"), target="llvm")) as bench:
            status = bench.wait_for("kit", "busy")
            assert status.up and "another client" in status.holder
            with connect(bench.request("kit")) as ours:
                threading.Timer(2.5, other.close).start()
                begin_session(ours)  # It is answered once the other has left.
            bench.wait_for("kit", "idle")
