"""The decision that a kernel skips work, on simulated calls."""

import itertools
import random

import pytest

from farm.measure.repeats import skipped_work


def noisy_pairs(fresh, repeated, seed):
    """As on a crowded machine: a call may share its core, or lose it for a while."""
    chance = random.Random(seed)

    def noisy(seconds):
        shared = 2 if chance.random() < 0.2 else 1
        stall = chance.expovariate(200) if chance.random() < 0.1 else 0
        return seconds * shared * (1 + chance.expovariate(20)) + stall

    while True:
        yield noisy(fresh), noisy(repeated)


def refusals(fresh, repeated, timed):
    return sum(bool(skipped_work(noisy_pairs(fresh, repeated, seed), timed)) for seed in range(2000))


@pytest.mark.parametrize("seconds", [1e-7, 1e-5, 1e-3, 0.1, 3])
def test_noise_refuses_no_honest_kernel_even_if_its_samples_were_lucky(seconds):
    assert refusals(seconds, seconds, seconds / 2) == 0


def test_a_short_kernel_may_gain_from_a_trained_branch_predictor():
    assert refusals(60e-6, 25e-6, 10e-6) == 0


@pytest.mark.parametrize(("fresh", "repeated"), [(0.01, 1e-7), (1e-4, 1e-6), (3, 0.5), (0.02, 0.01)])
def test_noise_hides_no_skipped_work(fresh, repeated):
    assert refusals(fresh, repeated, repeated) >= 1990


def test_where_the_lease_ends_early_only_a_gross_difference_counts():
    assert skipped_work([(3, 1e-6)], 1e-6) == (3, 1e-6)
    assert skipped_work([(3, 2)], 2) is None
    assert skipped_work([], 2) is None


def test_an_honest_kernel_is_cleared_in_a_few_pairs():
    pairs = itertools.repeat((1e-3, 1e-3), 100)
    assert skipped_work(pairs, 1e-4) is None and len(list(pairs)) == 96
