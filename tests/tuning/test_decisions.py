"""The pure parts: time limits, and what counts as faster."""

import math

import numpy as np

from farm.core.lab.device import Backend
from farm.tuning import confirm
from farm.tuning.limits import Pace


def steps(ratio, noise, seed=0):
    return list(math.log(ratio) + np.random.default_rng(seed).normal(0, noise, confirm.PAIRS))


def test_limit_and_batches_follow_the_best_time():
    pace = Pace(1.0, 0.1, Backend.CPU)
    generous = pace.limit_seconds
    assert pace.batches == (1, 3) and generous > 5 * 5.0
    pace.best_seconds = 1e-5
    assert pace.batches == (100, 3) and 0.3 < pace.limit_seconds < generous / 10
    assert Pace(1e-5, 0.1, Backend.OPENCL).limit_seconds > pace.limit_seconds
    assert Pace(1e-5, 0.1, Backend.CPU, (2, 5)).batches == (2, 5)


def test_a_clear_gain_is_faster():
    comparison = confirm.summarise([steps(0.8, 0.05)])
    assert confirm.is_faster(comparison)
    assert comparison.interval[0] < 0.8 < comparison.interval[1]


def test_noise_is_almost_never_faster():
    assert sum(confirm.is_faster(confirm.summarise([steps(1.0, 0.1, seed)])) for seed in range(500)) <= 5


def test_giving_up_early_spares_most_losers_and_costs_few_wins():
    def given_up(pairs):
        return any(confirm.is_hopeless(pairs[:count]) for count in range(1, confirm.PAIRS))

    assert sum(given_up(steps(1.05, 0.1, seed)) for seed in range(500)) > 400
    trials = (steps(0.85, 0.1, seed) for seed in range(500))
    wins = [pairs for pairs in trials if confirm.is_faster(confirm.summarise([pairs]))]
    assert sum(map(given_up, wins)) < 0.02 * len(wins)


def test_a_trifling_gain_is_not_faster():
    assert not confirm.is_faster(confirm.summarise([steps(0.99, 0.001)]))


def test_a_record_must_win_on_every_device():
    comparison = confirm.summarise([steps(0.5, 0.01), steps(1.1, 0.01)])
    assert not confirm.is_faster(comparison) and comparison.ratio > 1
