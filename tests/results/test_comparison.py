import math
import random
from collections import Counter

import pytest
from scipy import stats

from farm.core.errors import InputError, Status
from farm.core.lab.telemetry import Telemetry
from farm.core.runs.job import Sampling
from farm.results import Store, compare, compare_variants
from farm.results.analysis import ratios
from farm.results.analysis.stopping import should_stop
from tests.results import made


def timed(medians, **fields):
    return made.result(processes=made.processes(medians), **fields)


def shared_machine(draw, work):
    """Two variants sampled in turns: the level wanders, each process varies, and one in ten is disturbed."""
    level, found = 0.0, ([], [])
    while not all(should_stop(made.processes(each, device_seconds=0.2), Sampling()) for each in found):
        level += draw.gauss(0, 0.03)
        for medians, amount in zip(found, (1.0, work), strict=True):
            disturbance = draw.uniform(0.1, 0.7) if draw.random() < 0.1 else 0.0
            medians.append(amount * math.exp(level + draw.gauss(0, 0.04) + disturbance))
    return made.run(timed(found[0], workload="a"), timed(found[1], workload="b", job=1))


def test_calibration_on_a_simulated_shared_machine():
    draw = random.Random(0)
    same, more = (
        Counter(compare_variants(shared_machine(draw, work), "a").pairs[0].verdict for _ in range(200))
        for work in (1.0, 1.15)
    )
    assert same["faster"] + same["slower"] <= 4
    assert more["slower"] >= 180


def test_the_intervals_agree_with_scipy():
    draw = random.Random(1)
    first, second = ([draw.gauss(0, 0.1) for _ in range(count)] for count in (15, 25))
    _, interval = ratios.unpaired(first, second, ratios.Drift(0.0, "given"), miss=0.01)
    yuen = stats.ttest_ind(second, first, equal_var=False, trim=0.3).confidence_interval(0.99)
    assert [math.log(end) for end in interval] == pytest.approx(list(yuen))
    _, interval = ratios.paired(first[:5], miss=0.01)
    student = stats.ttest_1samp(first[:5], 0).confidence_interval(0.99)
    assert [math.log(end) for end in interval] == pytest.approx(list(student))


def test_pairing_by_turn_sees_through_drift_that_hides_the_change_otherwise():
    levels = [1.0, 1.4, 0.8, 1.9, 1.1, 0.7, 1.5]
    slower = made.processes(1.1 * level * wobble for level, wobble in zip(levels, made.STEADY, strict=True))
    for group, verdict in [(0, "slower"), (1, "inconclusive")]:
        variant = made.result(job=1, variant="tuned", processes=slower[2:], group=group)
        (pair,) = compare_variants(made.run(timed(levels), variant), "default").pairs
        assert pair.verdict == verdict
        assert (pair.drift is None) == (group == 0)
        assert group or pair.ratio == pytest.approx(1.1, rel=0.01)


def test_a_baseline_is_matched_within_each_device_and_schedule():
    seconds = {("pi", "a"): 1, ("pi", "b"): 2, ("orin", "a"): 8, ("orin", "b"): 1, ("nano", "b"): 1}
    run = made.run(*(made.result(s, 0, device, workload) for (device, workload), s in seconds.items()))
    comparison = compare_variants(run, "a")
    assert [(p.second.device, p.verdict) for p in comparison.pairs] == [("pi", "slower"), ("orin", "faster")]
    assert comparison.geometric_mean == pytest.approx(0.5)
    assert [(job.device, job.reason) for job in comparison.skipped] == [("nano", "the baseline: no result")]
    with pytest.raises(InputError, match='did you mean "default"'):
        compare_variants(run, "defualt")
    with pytest.raises(InputError, match="no other variant"):
        compare_variants(run, "default")


@pytest.mark.parametrize(
    ("factor", "drift", "verdict"),
    [
        (1.2, None, "slower"),
        (0.8, None, "faster"),
        (1.04, None, "inconclusive"),
        (1.04, 0.005, "slower"),
        (1.0, 0.005, "same"),
    ],
)
def test_separate_runs_allow_for_drift(factor, drift, verdict):
    (pair,) = compare(made.run(made.result(1.0)), made.run(made.result(factor)), drift=drift).pairs
    assert pair.ratio == pytest.approx(factor)
    assert pair.interval[0] < factor < pair.interval[1]
    assert pair.verdict == verdict


@pytest.mark.parametrize(
    ("earlier", "verdict"), [(made.STEADY, "slower"), ((1.0, 1.2) * 3 + (1.0,), "inconclusive")]
)
def test_earlier_runs_tell_how_much_this_series_drifts(earlier, verdict):
    with Store() as store:
        made.stored(store, made.result(50.0, threads=1))  # A step with a known cause is no drift.
        for seconds in (*earlier, 1.06):
            made.stored(store, made.result(seconds))
        (pair,) = compare(store.run("latest~1"), store.run("latest"), store).pairs
    assert (pair.drift.source, pair.verdict) == ("history", verdict)


def test_experiments_under_other_labels_are_not_taken_for_drift():
    with Store() as store:
        for seconds in made.STEADY:
            made.stored(store, made.result(seconds), label="main")
            made.stored(store, made.result(2.0), label="experiment")
        made.stored(store, made.result(1.06))
        assert compare(store.run("main"), store.run("latest"), store).pairs[0].verdict == "slower"


def test_more_comparisons_widen_each_interval():
    def interval(count):
        first, second = (made.run(*(made.result(device=f"d{n}") for n in range(count))) for _ in range(2))
        return compare(first, second).pairs[0].interval

    assert interval(100)[1] > interval(10)[1] > interval(1)[1]


def test_one_process_gives_a_ratio_but_no_verdict():
    (pair,) = compare(made.run(timed([1.0])), made.run(made.result(3.0))).pairs
    assert (pair.ratio, pair.interval, pair.verdict) == (pytest.approx(3.0), None, "inconclusive")


def test_what_differs_is_listed():
    second = made.result(
        processes=made.processes(made.STEADY, before=Telemetry(governors={"cpu0": "ondemand"})),
        tvm_build="0.28+bbbb",
        target={"kind": "llvm", "mcpu": "generic"},
        threads=2,
        emulated=True,
    )
    (pair,) = compare(made.run(made.result()), made.run(second)).pairs
    assert pair.marks == ("emulated",)
    assert list(map(str, pair.differences)) == [
        "tvm_build: 0.27.0+aaaa -> 0.28+bbbb",
        "target.mcpu: cortex-a76 -> generic",
        "threads: 4 -> 2",
        "governor: none -> ondemand",
        "emulated: none -> yes",
    ]


@pytest.mark.parametrize("unfinished", [False, True])
def test_a_job_that_stopped_working_is_told_from_one_that_never_worked_or_was_left_out(unfinished):
    first = made.run(
        made.result(workload="a"), made.failure(Status.CRASHED, workload="b"), made.result(workload="c")
    )
    failures = [made.failure(Status.WRONG_RESULT, workload=name) for name in "ab"]
    comparison = compare(first, made.run(*failures, jobs=2 + unfinished))
    assert {job.workload: job.broken for job in comparison.skipped} == {
        "a": True,
        "b": False,
        "c": unfinished,
    }
    assert comparison.geometric_mean is None


def test_a_change_of_compiler_is_a_condition_and_no_drift():
    with Store() as store:
        for seconds, compiler in [(0.01, "old")] * 4 + [(0.02, "new")] * 4:
            made.stored(store, made.result(seconds, compiler_build=compiler))
        (steady,) = compare(store.run("latest~1"), store.run("latest"), store).pairs
        (across,) = compare(store.run("latest~4"), store.run("latest"), store).pairs
    assert (steady.drift.source, steady.verdict) == ("history", "same")
    assert [str(difference) for difference in across.differences] == ["the farm's compiler changed"]
