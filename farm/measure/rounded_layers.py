"""Judges the integers that one layer of a quantised model gave for the reference's own input to it."""

from __future__ import annotations

import numpy as np

from farm.core.errors import WrongResult
from farm.measure.accuracy import Array

_USUAL_TOLERANCE = 1e-3
_FLOAT32_ERROR = 2.0**-15
"""Sums in float32 may be off by this share of a tensor's range, which matters only in 16 bits."""
_ONE_IN = 32
"""Of so many values that are not clipped, one may round the wrong way. A truncation does that to half."""
_FEWEST_IN_A_SLICE = 16


def verify_layer(name: str, got: Array, want: Array, tolerance: float) -> float:
    """Return the largest error in steps. A wanted value that ends in one half admits both its neighbours."""
    if got.shape != want.shape:
        raise WrongResult(f"{name} has the shape {got.shape}, but {want.shape} is right")
    error = got.astype(np.float32) - want
    beyond = np.abs(error) - (0.5 + np.ptp(want) * max(tolerance - _USUAL_TOLERANCE, _FLOAT32_ERROR))
    wrong = beyond > 0
    if (beyond > 1).any():
        place = np.unravel_index(np.argmax(beyond), got.shape)
        raise WrongResult(
            f"{name} is off by more than one step in {int((beyond > 1).sum())} of {got.size} values: at "
            f"{list(map(int, place))} it is {got[place]} instead of {want[place]:g}"
        )
    unclipped = np.count_nonzero((want > want.min()) & (want < want.max()))
    if wrong.sum() > unclipped / _ONE_IN:
        raise WrongResult(
            f"{name} rounds {int(wrong.sum())} of {got.size} values the wrong way, "
            f"{int((error[wrong] < 0).sum())} of them down"
        )
    for axis in range(got.ndim if wrong.sum() >= _FEWEST_IN_A_SLICE else 0):
        rest = tuple(each for each in range(got.ndim) if each != axis)
        counts, moving = wrong.sum(rest), ((want > want.min()) & (want < want.max())).sum(rest)
        # The values of a constant slice all round alike, and so count as one.
        faulty = (counts >= np.maximum(moving / 4, _FEWEST_IN_A_SLICE)) & (np.ptp(want, rest) > 1)
        if faulty.any():
            at = int(np.argmax(faulty))
            raise WrongResult(
                f"{name} rounds {counts[at]} of {got.size // len(counts)} values the wrong way at {at} on "
                f"axis {axis}"
            )
    return float(np.floor(np.abs(error).max()))
