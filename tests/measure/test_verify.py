from dataclasses import replace

import numpy as np
import pytest

from farm.core.errors import WrongResult
from farm.core.runs.artifact import Reference
from farm.measure.verify import verify

REFERENCE = Reference("numpy", 1e-3)


def floats(*values):
    return [np.array(values, "float32")]


def test_the_largest_error_is_returned():
    assert verify(floats(1, 2.001, -np.inf), floats(1, 2, -np.inf), REFERENCE) == pytest.approx(
        1e-3, rel=1e-3
    )


def test_a_value_near_zero_is_judged_by_the_size_of_the_others():
    assert verify(floats(1, -0.5, 0.0005), floats(1, -0.5, 0), REFERENCE) == pytest.approx(0.0005)


def uniform(seed, shape=(64, 64)):
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype("float32")


ROW, COLUMN = np.indices((64, 64))
REGIONS = {
    "above the diagonal": COLUMN > ROW,
    "all but a row": ROW > 0,
    "one value": (ROW == 3) & (COLUMN == 5),
}


@pytest.mark.parametrize("region", REGIONS)
@pytest.mark.parametrize(
    "large", [-1e4, -1e9, -np.inf, np.finfo("float32").min, 1e5 * uniform(2)], ids=list("abcde")
)
@pytest.mark.parametrize("size", [1e-5, 1, 100])
def test_large_values_hide_no_others(region, large, size):
    a, b = size * uniform(0), size * uniform(1)
    right, wrong, zeros = (np.where(REGIONS[region], np.float32(large), x) for x in (a - b, a + b, 0 * a))
    rounded = np.where(REGIONS[region], right, np.nextafter(right, np.float32(np.inf)))
    assert verify([rounded], [right], REFERENCE) > 0
    for got, want in [(wrong, right), (zeros, right)]:
        with pytest.raises(WrongResult):
            verify([got], [want], REFERENCE)


def test_one_wrong_value_among_large_rounded_ones_is_found():
    want = np.where(COLUMN > ROW, uniform(0) - 1e4, uniform(1))
    got = np.nextafter(want, np.float32(0))
    got[5, 0] += 0.05
    with pytest.raises(WrongResult, match=r"in 1 of 4096 values: at \[5, 0\]"):
        verify([got], [want], REFERENCE)


AFTER_A_PRODUCT = {
    "nothing": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "square": np.square,
    "gelu": lambda x: x * (1 + np.tanh(0.8 * (x + 0.045 * x**3))) / 2,
    "gate": lambda x: x * uniform(3, x.shape),
    "mask": lambda x: np.where(np.tri(*x.shape), x, -1e4).astype(x.dtype),
    "residual": lambda x: x - x.T,
}


@pytest.mark.parametrize("after", AFTER_A_PRODUCT)
@pytest.mark.parametrize("size", [1e-6, 1e-2, 1, 1e2, 1e6])
@pytest.mark.parametrize("count", [4, 32, 256])
def test_a_product_that_is_summed_in_float32_passes_at_any_size(after, size, count):
    for seed in range(2048 // count // 8):
        a, b = np.float32(size) * uniform(seed, (count, 512)), uniform(seed + 1000, (512, count))
        summed = sum(np.outer(a[:, k], b[k]) for k in range(512))
        want = AFTER_A_PRODUCT[after](a.astype("float64") @ b).astype("float32")
        assert verify([AFTER_A_PRODUCT[after](summed)], [want], REFERENCE) >= 0


def test_a_cosine_takes_the_place_of_the_rule():
    want, reference = uniform(0), replace(REFERENCE, least_cosine=0.99)
    assert verify([want + 0.1 * uniform(1)], [want], reference) > 0.09
    for got in (want + 0.2 * uniform(1), 0 * want, np.where(ROW + COLUMN, want, np.nan)):
        with pytest.raises(WrongResult, match="tolerance"):
            verify([got], [want], reference)


@pytest.mark.parametrize(
    ("got", "want"),
    [
        (floats(1, 2.01), floats(1, 2)),
        (floats(1, np.nan), floats(1, 2)),
        (floats(1, np.nan), floats(1, np.nan)),
        (floats(1, np.inf), floats(1, 2)),
        (floats(1, 2), floats(1, np.inf)),
        (floats(0, 1e-20), floats(0, 0)),
        (floats(1, 1), floats(1)),
        (floats(1) * 2, floats(1)),
        ([np.array([2**62 + 1])], [np.array([2**62])]),
        ([np.array(True)], [np.array(False)]),
    ],
)
def test_wrong_outputs_are_refused(got, want):
    with pytest.raises(WrongResult):
        verify(got, want, REFERENCE)


def test_the_message_gives_the_place_the_error_and_the_tolerance():
    got = np.ones((2, 3), "float32")
    got[1, 2] = 1.5
    with pytest.raises(
        WrongResult, match=r"1 of 6 values: at \[1, 2\] .* error of 0.5 where the tolerance is 0.002"
    ):
        verify([got], [np.ones((2, 3), "float32")], REFERENCE)
