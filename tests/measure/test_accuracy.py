"""Accuracy is that of the worst output of the worst sample."""

from dataclasses import replace

import numpy as np
import pytest

from farm.core.errors import WrongResult
from farm.core.runs.artifact import Reference
from farm.core.runs.result import Accuracy
from farm.jobs.scoring import of_verified_call
from farm.measure.accuracy import WORST_DB, Tally, accuracy, require_cosine, shortfall

STACK = np.random.default_rng(0).normal(size=(4, 2, 16)).astype("float32")


def lowered(**fields):
    return Reference("onnxruntime", 1e-3, from_float=True, **fields)


def over_samples(outputs, expected, is_network):
    tally = Tally(is_network)
    for number in range(len(expected[0])):
        tally.add(*([stack[number] for stack in stacks] for stacks in (outputs, expected)))
    return replace(tally.accuracy(), samples=None)


def test_accuracy_is_absent_where_it_means_nothing():
    scores = np.array([[3, 4, 0], [0, 0, 5]], "float32")
    found = accuracy([np.array([[4, 3, 0], [0, 0, 5]], "float32")], [scores], is_network=True)
    assert found == Accuracy(pytest.approx(49 / 50), pytest.approx(10 * np.log10(25)), 0.5)
    assert accuracy([scores], [scores], is_network=False) == Accuracy(1, None, None)
    assert accuracy([np.arange(3)], [np.arange(3)], is_network=True) == Accuracy()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 0])
@pytest.mark.parametrize("ruined", [0, 1])
def test_one_ruined_sample_of_either_output_decides(value, ruined):
    got = [STACK.copy(), STACK.copy()]
    got[ruined][2] = value
    found = over_samples(got, [STACK, STACK], is_network=True)
    assert found.cosine == 0 and found.sqnr_db == (WORST_DB if value else 0)
    assert "cosine to the float model is 0," in shortfall(lowered(least_accuracy=0.99), found)


def test_only_what_the_reference_has_too_may_be_infinite_or_zero():
    masked, zeros = np.where(STACK > 1, -np.inf, STACK), 0 * STACK
    assert over_samples([masked, zeros], [masked, zeros], False) == Accuracy(1)
    assert over_samples([STACK], [masked], False).cosine == over_samples([STACK], [zeros], False).cosine == 0


@pytest.mark.parametrize("size", [1e-200, 1, 1e200])
def test_loud_samples_hide_no_quiet_one(size):
    want = STACK * np.float64([1e3, 1e3, 1e-3, 1e3])[:, None, None] * size
    got = want.copy()
    got[2] *= -1
    found = over_samples([got], [want], False)
    assert (found.cosine, found.sqnr_db) == pytest.approx((-1, -20 * np.log10(2)))


def test_an_output_of_one_value_is_judged_by_more_than_its_sign():
    assert over_samples([np.float32([[1], [9]])], [np.float32([[9], [1]])], False).cosine < 0.3


def test_an_output_of_another_size_is_all_noise():
    assert accuracy([STACK[:3]], [STACK], is_network=True) == Accuracy(0, WORST_DB)


def test_a_float_models_cosine_is_required_of_every_sample():
    got = STACK.copy()
    got[3] = 0
    with pytest.raises(WrongResult, match="worst sample"):
        require_cosine(Reference("onnxruntime", 1e-3, least_cosine=0.9), over_samples([got], [STACK], False))


def test_a_lower_precision_has_no_figure_from_a_generated_input():
    assert of_verified_call(lowered(lacking="give samples"), Accuracy(1.0)).accuracy is None
