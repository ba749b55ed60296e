import asyncio
import contextlib
import sqlite3
from dataclasses import replace

import pytest

from farm.core.errors import Unreachable
from farm.core.runs.job import Plan
from farm.core.system import folders
from farm.jobs import active_run
from farm.jobs.active_run import ActiveRun
from farm.results import Store
from farm.results.report.json_forms import run_json
from tests.jobs.fake import FakeWorkers, exactly, execute, jobs, raising

PAIR = Plan(jobs("naive", "default"), exactly(4))


def shared_turns(results):
    first, second = ({process.turn for process in result.processes} for result in results)
    return len(first & second)


def test_variants_go_back_and_forth_and_keep_the_device_within_a_round():
    workers = FakeWorkers()
    assert shared_turns(execute(workers, PAIR)) == 4
    assert [each.key.split()[1] for each in workers.timed] == ["naive", "default", "default", "naive"] * 2
    assert [(claim.turn.follows, claim.turn.more) for claim in workers.claims] == [
        (False, True),
        (True, False),
    ] * 4


def test_a_pair_that_someone_came_between_is_no_pair():
    workers = FakeWorkers()
    workers.intruded = {3}
    assert shared_turns(execute(workers, PAIR)) == 3


def test_a_pair_that_a_reboot_came_between_is_no_pair():
    workers = FakeWorkers()
    workers.before[1] = raising(Unreachable("link", "it broke"))
    assert shared_turns(execute(workers, PAIR)) == 3


@pytest.mark.parametrize(("reproducible", "leases"), [(True, 4), (False, 7)])
def test_a_result_is_of_one_binary_whatever_a_rebuild_gives(reproducible, leases):
    workers = FakeWorkers()
    workers.reproducible = reproducible
    workers.before[2] = workers.cache.clear
    (result,) = execute(workers, Plan(jobs(), exactly(4)))
    assert (len(result.processes), len(workers.timed)) == (4, leases)
    assert {artifact.digest for artifact in workers.timed[-4:]} == {result.artifact}
    assert workers.tasks[-4].call_seconds is None, "none of its processes measured the accuracy"


def test_a_run_waits_for_a_locked_store_says_so_and_says_what_it_timed(monkeypatch):
    monkeypatch.setattr(active_run, "BUSY_SECONDS", 0.05)
    workers = FakeWorkers()

    async def follow(other):
        run = ActiveRun(workers, "abc", PAIR, "me", False)
        while not (progress := await run.progress(0)).waiting:
            assert not progress.ended
        other.execute("COMMIT")
        await run.task
        return progress.waiting

    with Store() as store, contextlib.closing(sqlite3.connect(store.path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert str(folders.store()) in asyncio.run(follow(other))
        naive, default = run_json(store.run("abc"))["results"]
    assert [naive[key] for key in ("variant", "engine", "compute")] == ["naive", "tvm", "float32"]
    assert (naive["artifact"], default["artifact"]) == tuple(each.digest for each in workers.timed[:2])
    assert naive["compiler_build"] == naive["conditions"]["compiler_build"] == "c1"


def test_a_job_whose_reference_timed_out_fails():
    workers = FakeWorkers()
    execute(workers, Plan(jobs(), exactly(1)))
    workers.cache["mm default"] = replace(workers.cache["mm default"], reference_failure="it timed out")
    (result,) = execute(workers, Plan(jobs(), exactly(1)))
    assert (result.status, result.error) == ("build_failed", "it timed out")
