"""A model's footprint, and calls that are made as an application makes them."""

import os

import pytest

import farm
from farm.core.runs.job import RunOptions, Sampling
from farm.results.analysis import as_used
from tests.support.lab import QUICK, SMALL_MATMUL, kernel, kernel_library, write

MIB = 1 << 20


@pytest.fixture(scope="module")
def placed(tmp_path_factory):
    return tmp_path_factory.mktemp("device") / "placed"


@pytest.fixture(scope="module")
def fleet(open_fleet, placed):
    return open_fleet(
        here={"local": True, "workdir": str(placed.parent), "env": {"PLACED_FILE": str(placed)}}
    )


@pytest.fixture
def run(fleet, tmp_path):
    def run_(workloads, options=QUICK, **keys):
        results = fleet.run(
            write(tmp_path / "suite.yaml", workloads=workloads, **keys), options=options
        ).results
        assert [result.error for result in results] == [None] * len(results)
        return results

    return run_


def test_peak_memory_is_the_kernel_s_and_not_the_verifier_s(run, tmp_path):
    (tmp_path / "k.py").write_text(
        "from tvm import te\n"
        "def double():\n"
        "    a = te.placeholder((4 << 20,), 'float32')\n"
        "    return te.create_prim_func([a, te.compute(a.shape, lambda i: a[i] * 2)])\n"
        "def twice(a): return a * 2\n"
    )
    checked = {"python": "k.py:double", "reference": "k.py:twice"}
    empty, using, verified = run(
        {"empty": kernel("nothing"), "using": kernel("uses_64_mib"), "checked": checked}
    )
    assert using.peak_memory_bytes - empty.peak_memory_bytes == pytest.approx(64 * MIB, abs=3 * MIB)
    # An input and an output of 16 MiB each, and no copy of the reference.
    assert verified.verified
    assert verified.peak_memory_bytes - empty.peak_memory_bytes == pytest.approx(32 * MIB, abs=6 * MIB)


def test_the_first_call_is_timed_apart(run):
    (result,) = run({"slow": kernel("slow_at_first")})
    assert result.first_call_seconds >= 0.1 > result.median_seconds
    assert result.artifact_bytes == kernel_library().stat().st_size


def test_a_rate_paces_the_calls_and_counts_the_late_ones(run):
    quick, late = run({"quick": kernel("nothing"), "late": kernel("nap")}, rate=60)
    assert as_used.deadlines(quick)[1] == 60 and quick.processes[0].device_seconds >= 1
    missed, calls = as_used.deadlines(late)  # A call takes 20 ms, and the next is due in 17.
    assert missed == calls == len(late.samples_seconds)
    assert quick.parameters["rate_hz"] == "60"


def test_a_duration_keeps_one_process_going_in_a_series_of_its_own(run):
    (plain,), (result,) = run({"long": kernel("nap")}), run({"long": kernel("nap")}, duration="1s")
    (process,) = result.processes
    assert result.stopped == "duration" and process.windows[-1].end_seconds >= 0.9
    assert as_used.sustained(result).last.median_seconds >= 0.02
    assert [each.parameters.get("duration_seconds") for each in (plain, result)] == [None, "1"]
    with farm.Store() as store:
        assert [len(series.points) for series in store.history("long")] == [1, 1]


def test_a_sweep_of_threads_uses_that_many_cores(run, placed):
    cores = sorted(os.sched_getaffinity(0))[:2]
    results = run({"placed": kernel("placed")}, threads=[1, 2])
    assert [(r.variant, r.threads) for r in results] == [("default+1thread", 1), ("default+2threads", 2)]
    tasks = {}
    for process, task, *_ in map(str.split, placed.read_text().splitlines()):
        tasks.setdefault(process, set()).add(task)
    assert [len(each) for each in tasks.values()] == [1, 2]
    assert [len(result.cores) for result in results] == [1, len(cores)]


def test_processes_place_their_memory_differently_and_keep_its_alignment(run, placed):
    placed.write_text("")
    eight = RunOptions(sampling=Sampling(min_processes=8, max_processes=8))
    run({"allocates": kernel("allocates") | {"args": [{"shape": [1 << 18]}]}}, eight)
    places = zip(*(map(int, line.split()) for line in placed.read_text().splitlines()), strict=True)
    placed.write_text("")
    for offsets, alignment in zip(places, (64, 16, 256), strict=True):
        assert len(set(offsets)) > 2 and not any(offset % alignment for offset in offsets)


def test_a_batch_gives_items_a_second(run):
    sizes = {"in_channels": 2, "out_channels": 2, "height": 4, "width": 4}
    _, four, product = run({"conv": {"op": "conv2d", "batch": [1, 4], **sizes}, "mm": SMALL_MATMUL})
    assert four.measurements["items"].value == pytest.approx(4 / four.median_seconds)
    assert "items" not in product.measurements
