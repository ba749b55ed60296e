"""How far a right answer may lie from the reference, in the sense of `farm.measure.verify`."""

from __future__ import annotations

import math
from collections.abc import Iterable

_FLOAT32_ROUNDING = 2.0**-24


def for_operator(dtype: str, terms: int) -> float:
    """For sums of `terms` products. One lost product is an error of about 1 / sqrt(terms)."""
    if dtype == "float16":
        return 2e-3  # Sums are kept in float32, so only the result is rounded, by 2**-11 at most.
    # Rounding errors add up as a random walk. The floor leaves room for Winograd's transforms.
    return max(1e-4, 8 * _FLOAT32_ROUNDING * math.sqrt(terms))


def for_network(dtype: str) -> float:
    """For the built-in networks. In float16 every weight and every layer's output is rounded."""
    return 2e-2 if dtype == "float16" else 1e-4


def for_user_code(dtypes: Iterable[str]) -> float:
    """For models and kernels whose conditioning and order of summation are unknown."""
    return 3e-2 if "float16" in dtypes else 1e-3
