"""No call waits for a lease that its own thread holds."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import farm
from tests.support import lab

SMALL = farm.Workload("small", farm.Matmul("matmul", 8, 8, 8))


@pytest.fixture(scope="module")
def fleet(open_fleet, tmp_path_factory):
    here = {"local": True, "workdir": str(tmp_path_factory.mktemp("device"))}
    relaxed = here | {"exclusive": False}
    return open_fleet(
        cpu=here,
        gpu=here | {"pool": "mixed"},
        spare=relaxed | {"pool": "mixed"},
        one=relaxed | {"pool": "pair"},
        two=relaxed | {"pool": "pair"},
    )


def test_what_needs_the_leased_machine_is_refused(fleet, tmp_path):
    calls = [
        lambda: fleet.run(SMALL, "cpu"),
        lambda: fleet.run(SMALL, "one"),
        lambda: fleet.profile(SMALL, "one"),
        lambda: fleet.check("gpu"),
        lambda: fleet.exec("true", "gpu"),
        lambda: fleet.get("a", tmp_path, "cpu"),
        lambda: fleet.prune(1, "cpu"),
        lambda: fleet.lease("cpu").__enter__(),
        lambda: fleet.lease("gpu").__enter__(),
        lambda: farm.tune(fleet, SMALL, "one"),
        lambda: farm.build(SMALL, "llvm", tmp_path / "small.so"),
    ]
    with fleet.lease("cpu") as remote:
        for call in calls:
            with pytest.raises(farm.FarmError, match="your own lease of cpu"):
                call()
        assert fleet.exec("true", "one")[0].ok and fleet.status().devices
        with fleet.lease("mixed") as second:
            assert second.cpu().exist and remote.cpu().exist


def test_a_pool_gives_each_of_its_devices_once(fleet):
    with fleet.lease("pair"), fleet.lease("pair"):
        with pytest.raises(farm.FarmError, match="your own lease"), fleet.lease("pair"):
            pass
        assert fleet.run(SMALL, "spare", options=lab.QUICK).ok


def test_another_thread_waits_and_a_lease_that_has_ended_holds_nothing_up(fleet):
    with ThreadPoolExecutor() as threads, fleet.lease("one"):
        waiting = threads.submit(fleet.exec, "true", "one")
        assert fleet.release("one")
        assert waiting.result()[0].ok and fleet.exec("true", "one")[0].ok


def test_a_call_from_on_output_is_refused(fleet):
    (result,) = fleet.exec("echo", "one", on_output=lambda *_: fleet.exec("true", "one"))
    assert "cannot be called from `on_output`" in result.error
