import random

import pytest

from farm.results import Store, layout
from farm.results.analysis.steps import find_steps
from tests.results import made


def noisy(levels, seed, noise=0.01):
    generator = random.Random(seed)
    return [level * generator.lognormvariate(0, noise) for level in levels]


@pytest.mark.parametrize(
    ("levels", "steps"),
    [
        ([], {}),
        ([1], {}),
        ([1] * 20, {}),
        ([1] * 9 + [2] + [1] * 9, {}),
        ([1, 1.5], {1: 1.5}),
        ([1] * 19 + [1.2], {19: 1.2}),
        ([1] * 8 + [1.1] * 8, {8: 1.1}),
        ([1] * 6 + [1.3] * 6 + [0.65] * 6, {6: 1.3, 12: 0.5}),
    ],
)
def test_steps_are_found_where_the_level_moved(levels, steps):
    right = sum(find_steps(noisy(levels, seed)) == pytest.approx(steps, rel=0.05) for seed in range(100))
    assert right >= 95


def test_a_noisy_machine_has_no_steps():
    assert sum(bool(find_steps(noisy([1] * 20, seed, 0.15))) for seed in range(100)) <= 10


def test_a_step_is_placed_between_commits():
    with Store() as store:
        for number, seconds in enumerate([1, 1.01, 0.99, 1.5, 1.5, 1.49]):
            made.stored(store, made.result(seconds), commit=str(number) * 40)
        (series,) = store.history("mm")
    assert layout.step_notes(series) == ["It stepped by +50.0% between commits 2222222222 and 3333333333."]
