"""Which choice to ship, and whether a footprint has grown."""

from dataclasses import replace

import pytest

from farm.core.lab.device import Backend
from farm.core.runs.result import Accuracy, Process, Window
from farm.results import Store, compare_kept, compare_variants, judge
from farm.results.analysis import as_used
from farm.results.analysis.ranking import rankings
from tests.results import made

MIB = 1 << 20
USUAL = {"peak_memory_bytes": 100 * MIB, "load_seconds": 0.1, "accuracy": Accuracy(1.0)}


def beaten(*results):
    (ranking,) = rankings(made.run(*(replace(each, job=job) for job, each in enumerate(results))))
    return {
        choice.result.variant: choice.beaten_by and choice.beaten_by.variant for choice in ranking.choices
    }


def choice(name, seconds, **fields):
    return made.result(seconds, variant=name, **USUAL | fields)


@pytest.mark.parametrize(
    ("slower", "is_beaten"),
    [
        ({}, True),
        ({"peak_memory_bytes": 99 * MIB}, True),
        ({"peak_memory_bytes": 90 * MIB}, False),
        ({"peak_memory_bytes": 90 * MIB, "peak_gpu_memory_bytes": 20 * MIB}, True),
        ({"peak_memory_bytes": None}, False),
        ({"backend": Backend.CUDA}, False),
        ({"load_seconds": 0.05}, False),
        ({"accuracy": Accuracy(1.0, top1_agreement=1.0)}, False),
        ({"emulated": True}, False),
    ],
)
def test_a_slower_choice_is_beaten_unless_it_is_better_in_something(slower, is_beaten):
    found = beaten(choice("slow", 0.02, **slower), choice("fast", 0.01))
    assert list(found.items()) == [("fast", None), ("slow", "fast" if is_beaten else None)]


def test_speed_that_costs_accuracy_or_is_not_sure_beats_nothing():
    assert not any(beaten(choice("rough", 0.01, accuracy=Accuracy(0.99)), choice("exact", 0.02)).values())
    assert not any(beaten(choice("one", 0.01), choice("other", 0.01002)).values())


def test_a_precision_of_unknown_accuracy_beats_only_its_own_kind():
    def lower(name, seconds, compute):
        return choice(name, seconds, compute=compute, accuracy=None)

    found = beaten(lower("a", 0.01, "int8"), lower("b", 0.02, "float16"), lower("c", 0.03, "int8"))
    assert list(map(bool, found.values())) == [False, False, True]


def test_an_emulated_timing_comes_last():
    assert list(beaten(choice("qemu", 0.001, emulated=True), choice("real", 0.01))) == ["real", "qemu"]


def test_a_device_as_the_baseline_allows_for_drift():
    def pair(baseline, **other):
        run = made.run(made.result(0.01, device="x86"), made.result(0.02, 1, **{"device": "x86"} | other))
        (found,) = compare_variants(run, baseline).pairs
        return found

    devices, variants = pair("x86", device="pi"), pair("default", variant="naive")
    assert (devices.second.device, devices.verdict, devices.ratio) == ("pi", "slower", pytest.approx(2))
    assert devices.drift and not variants.drift
    assert devices.interval[0] < variants.interval[0] and variants.interval[1] < devices.interval[1]


@pytest.mark.parametrize(
    ("field", "before", "after", "said"),
    [
        ("peak_memory_bytes", 100 * MIB, 110 * MIB, "peak memory grew"),
        ("peak_memory_bytes", 20 * MIB, 22 * MIB, None),
        ("peak_memory_bytes", 1000 * MIB, 1010 * MIB, None),
        ("artifact_bytes", 1 * MIB, 2 * MIB, "artifact grew"),
        ("load_seconds", 0.1, 0.2, "load grew"),
        ("load_seconds", 0.001, 0.002, None),
        ("first_call_seconds", 0.2, 0.1, None),
    ],
)
def test_the_gate_fails_a_footprint_that_has_grown(field, before, after, said):
    def side(job, variant, value):
        each = {field: value} if field in Process.__dataclass_fields__ else {}
        processes = made.processes([0.01 * factor for factor in made.STEADY * 2], **each)
        return made.result(job=job, variant=variant, processes=processes, artifact=variant, **{field: value})

    run = replace(made.run(side(0, "default", after), side(1, "default@abc", before)), against="abc")
    gate = judge(compare_kept(run), 3)
    assert gate.outcome == ("failed" if said else "passed")
    assert [said in failure for failure in gate.failures] == [True] * bool(said)


def test_a_long_run_sets_its_last_minute_against_its_first():
    windows = tuple(
        Window(end, 0.01 if end <= 300 else 0.015, 100, 40 + end / 10, throttled=end > 300)
        for end in range(10, 601, 10)
    )
    result = made.result(processes=(Process((0.01,), windows=windows),), duration_seconds=600)
    with Store() as store:
        (stored,) = store.run(made.stored(store, result)).results
    found = as_used.sustained(stored)
    assert (found.span_seconds, found.ratio, found.throttled_share) == (60, pytest.approx(1.5), 0.5)
    assert (found.first.temperature_celsius, found.last.temperature_celsius) == (43.5, 97.5)
