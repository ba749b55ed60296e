"""Runs, checks, profiles and tuning meet a lost device, an evicted artifact and a stopped farm alike."""

import asyncio
import contextlib
from dataclasses import replace

import pytest

from farm.core.errors import Crashed, FarmStopped, Unreachable
from farm.core.lab.device import Device
from farm.core.runs.artifact import BuildRequest
from farm.core.runs.job import Plan, RunOptions
from farm.core.runs.variant import Variant
from farm.core.runs.workload import Schedule, Suite
from farm.core.system.loop import Loop
from farm.jobs import checkup, profiling, session
from farm.jobs.session import DeviceSession
from farm.tuning import confirm
from farm.tuning.pool import NoDevicesLeft, Pool
from tests.jobs.fake import FACTS, MM, FakeWorkers, exactly, execute, jobs, raising

LINK = Unreachable("link", "the connection broke")


def run(workers):
    return execute(workers, Plan(jobs(), exactly(2)))[0].error


def check(workers):
    (found,) = asyncio.run(checkup.check(workers, [Device("pi")]))
    return None if found.ok else found.steps[-1].detail


def profile(workers):
    return asyncio.run(profiling.profile(workers, Suite((MM,)), [Device("pi")], RunOptions()))[0].error


def tune(workers):
    with contextlib.closing(Loop()) as loop, DeviceSession(workers, "pi", RunOptions()) as device:
        loop.wait(device.ready())
        pool = Pool(workers, loop, [device])
        sides = [pool.wait(device.build(BuildRequest(MM, Variant(s), FACTS.platform))) for s in Schedule]
        try:
            pool.wait(confirm.compare(pool, *sides[:2], 0.01))
        except (NoDevicesLeft, Crashed) as error:
            return str(error)
    return None


@pytest.fixture(params=[run, check, profile, tune])
def use(request, monkeypatch):
    """Gives the error, or None."""
    monkeypatch.setattr(session, "RETRY_SECONDS", 0)
    return request.param


@pytest.fixture
def workers():
    made = FakeWorkers()
    yield made
    assert not made.reserved and not +made.in_use


def lose(workers, *refusals):
    def fail():
        workers.refusals += refusals
        raise LINK

    workers.before[0] = fail


def test_a_lost_device_is_waited_for_and_its_files_are_hashed_again(use, workers):
    lose(workers, *[Unreachable("connect", "it refused")] * 5)
    assert use(workers) is None
    assert not workers.refusals and workers.claims[1].rehash


@pytest.mark.parametrize("step", ["inventory", "drained"])
def test_a_device_that_was_taken_away_is_not_waited_for(use, workers, step):
    lose(workers, Unreachable(step, "it is gone"))
    assert f"{step}: it is gone" in use(workers)


def test_a_device_that_comes_back_as_another_is_not_timed(use, workers):
    def swap():
        workers.facts = replace(FACTS, threads=1)
        raise LINK

    workers.before[0] = swap
    assert "came back as another device" in use(workers)
    assert not workers.timed


def test_an_evicted_artifact_is_built_again(use, workers):
    workers.before[0] = workers.cache.clear
    assert use(workers) is None
    assert workers.timed[0].build_id != workers.claims[0].artifact.build_id


def test_a_kernel_that_crashes_is_not_tried_again(use, workers):
    workers.before[0] = raising(Crashed("SIGSEGV"))
    assert "SIGSEGV" in use(workers)
    assert len(workers.claims) == 1


def test_a_stopped_farm_ends_the_work(use, workers):
    workers.before[0] = raising(FarmStopped("it has stopped"))
    with pytest.raises(FarmStopped):
        use(workers)


def test_a_kernel_that_keeps_taking_its_device_down_costs_only_its_own_job(workers):
    workers.before = dict.fromkeys(range(session.MAX_SETBACKS), raising(LINK))
    results = execute(workers, Plan(jobs("naive", "default"), exactly(2)))
    assert [result.status for result in results] == ["unreachable", "ok"]


def test_a_claim_protects_the_bundles_of_the_jobs_that_are_still_interleaved(workers):
    workers.before[1] = raising(Crashed("a segmentation fault"))
    execute(workers, Plan(jobs(*Schedule), exactly(2)))
    a, b, c = (claim.artifact.bundle.digest for claim in workers.claims[:3])
    assert [claim.turn.beside for claim in workers.claims[:4]] == [(b, c), (a, c), (a,), (a,)]
