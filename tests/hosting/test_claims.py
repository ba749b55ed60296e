"""Who gets a device next, under a real tracker and agent but without Ray."""

import time

import pytest

from farm.core.lab.claim import Claim, Turn
from farm.core.lab.device import Device
from farm.core.runs.artifact import Artifact
from farm.core.runs.bundle import Bundle
from farm.hosting.claims import Claims
from farm.leasing.queue import Grant
from tests.support.bench import Bench, begin_session, connect, is_waiting
from tests.support.lab import until


@pytest.fixture
def bench(tmp_path):
    with Bench(*(Device(name, workdir=str(tmp_path)) for name in ("cpu", "gpu"))) as started:
        started.wait_for("cpu", "idle")
        started.wait_for("gpu", "idle")
        yield started


@pytest.fixture
def lease(bench, tmp_path):
    """One whole lease of a job. Gives whether it directly followed the last."""
    (tmp_path / "file").write_text("content")
    artifact = Artifact("key", tmp_path, Bundle.of([tmp_path / "file"]), "model", "main", ())
    claims = Claims(bench.group, None)

    def take(priority=1, **fields):
        claim = Claim("cpu", "holder", "run", priority, artifact, False, 60, Turn(**fields))
        staged = bench.loop.wait(claims.acquire("claim", claim))
        with connect(Grant(*staged.gateway, staged.ticket)) as connection:
            begin_session(connection)
        bench.loop.wait(claims.end("claim", False))
        return staged.back_to_back

    return take


def release(bench):
    bench.do(bench.group.monitors["cpu"].release, "holder")


def queued(bench, priority):
    request = bench.request_soon("cpu", priority)
    until(lambda: bench.do(bench.tracker.queue.waiting))
    return request


def test_no_one_comes_between_the_halves_of_a_pair(bench, lease):
    lease(more=True)
    urgent = queued(bench, priority=100)
    assert lease(follows=True)
    assert not urgent.done()
    release(bench)
    assert urgent.result(30)


def test_no_other_device_of_the_machine_comes_between_them(bench, lease):
    lease(more=True)
    with connect(bench.request("gpu")) as neighbour:
        assert is_waiting(neighbour)
        assert lease(follows=True)


def test_a_run_keeps_its_place_before_a_lower_priority_while_it_is_between_leases(bench, lease):
    lease(priority=5)
    patient = queued(bench, priority=0)
    for _ in range(3):
        time.sleep(0.1)
        lease(priority=5)
        assert not patient.done()
    release(bench)
    assert patient.result(30)
