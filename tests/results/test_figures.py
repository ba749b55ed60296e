import random

import pytest
from scipy import stats

from farm.core.errors import Status
from farm.core.runs.job import Sampling
from farm.core.runs.measurements.intervals import median_interval
from farm.core.runs.result import Process, Stopped
from farm.results import timing
from farm.results.analysis.figures import percentiles
from farm.results.analysis.stopping import leaving, should_stop
from tests.results import made

NOISY = (1.0, 1.3, 0.8, 1.2, 0.9) * 8


@pytest.mark.parametrize("count", [3, 4, 5, 6, 9, 17, 40])
def test_the_interval_holds_the_true_median_of_a_skewed_distribution(count):
    draw = random.Random(count)
    intervals = [median_interval([draw.lognormvariate(0, 0.3) for _ in range(count)]) for _ in range(2000)]
    assert 0.94 <= sum(low <= 1 <= high for low, high in intervals) / 2000 <= 0.995


def test_the_interval_is_the_narrowest_that_the_binomial_distribution_allows():
    for count in range(6, 120):
        low, high = median_interval(range(1, count + 1))
        assert low + high == count + 1
        assert stats.binom.cdf(low - 1, count, 0.5) <= 0.025 < stats.binom.cdf(low, count, 0.5)


def test_each_process_counts_once_however_many_samples_it_has():
    uneven = (Process((9.0,) * 1000), Process((1.0,)), Process((2.0,)))
    timed = timing(made.result(processes=uneven, flops=4 * 10**9))
    assert (timed.median_seconds, timed.gflops) == (2.0, 2.0)
    assert timing(made.result(processes=uneven[:2])).interval_seconds is None
    assert timing(made.failure(Status.WRONG_RESULT, processes=uneven)) is None


def test_a_timer_that_reads_zero_divides_nothing_by_zero():
    timed = timing(made.result(processes=made.processes([0.0] * 4), flops=1))
    assert timed.median_seconds < 1e-9
    assert timed.spread == 0


def test_percentiles_need_enough_single_calls():
    calls = tuple(map(float, range(1, 101)))
    assert percentiles(made.result(processes=(Process(calls),))) == {50: 50, 90: 90, 99: 99}
    assert percentiles(made.result(processes=(Process(calls[:20]),))) == {50: 10, 90: 18}
    assert percentiles(made.result(processes=(Process(calls), Process(calls, calls_per_sample=2)))) == {}


@pytest.mark.parametrize(
    ("medians", "seconds_each", "sampling", "expected"),
    [
        (made.STEADY, 0.1, Sampling(), (5, Stopped.PRECISE)),
        (made.STEADY, 0.1, Sampling(min_processes=1), (3, Stopped.PRECISE)),
        (made.STEADY, 1.0, Sampling(), (5, Stopped.PRECISE)),
        (NOISY, 0.5, Sampling(), (10, Stopped.BUDGET)),
        (NOISY, 0.01, Sampling(), (40, Stopped.PROCESSES)),
        (made.STEADY, 6.0, Sampling(), (3, Stopped.BUDGET)),
        (made.STEADY, 60.0, Sampling(), (2, Stopped.BUDGET)),
        (made.STEADY, 0.1, Sampling(max_processes=1), (1, Stopped.PROCESSES)),
    ],
)
def test_when_sampling_stops(medians, seconds_each, sampling, expected):
    processes = made.processes(medians, device_seconds=seconds_each)
    decisions = ((count, should_stop(processes[:count], sampling)) for count in range(len(processes) + 1))
    assert next(decision for decision in decisions if decision[1]) == expected


def test_a_precise_job_stays_for_its_neighbours_until_its_own_budget_is_spent():
    precise, noisy = (made.processes(medians[:6], device_seconds=0.1) for medians in (made.STEADY, NOISY))
    precise_and_spent = made.processes(made.STEADY[:6], device_seconds=1.0)
    assert leaving([precise, noisy], Sampling()) == [None, None]
    assert leaving([precise, ()], Sampling()) == [None, None]
    assert leaving([precise, precise], Sampling()) == [Stopped.PRECISE, Stopped.PRECISE]
    assert leaving([precise_and_spent, noisy], Sampling()) == [Stopped.PRECISE, None]
