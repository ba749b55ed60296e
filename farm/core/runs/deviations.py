"""The figures by which an output of a model that rounds coarsely is judged.

One value that rounds the other way changes how thousands round in the next layer, so two right
implementations agree only as well as rounding noise allows. A fault is larger than that noise, or it
shifts a whole channel one way, which noise does not.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray


def deviations(got: NDArray[Any], want: NDArray[Any]) -> list[float]:
    """The largest error, the root mean square of all, and for each axis that of its slices' mean errors."""
    with np.errstate(invalid="ignore", over="ignore"):
        error = np.where(got == want, 0, got.astype(np.float64) - want.astype(np.float64))
        means = [
            error.mean(tuple(set(range(error.ndim)) - {axis})) for axis in range(error.ndim) if error.size
        ]
        spreads = [np.sqrt(np.square(each).sum() / max(each.size, 1)) for each in (error, *means)]
        return [float(np.abs(error).max(initial=0)), *map(float, spreads)]


def title(place: int) -> str:
    return ("largest error", "typical error", f"typical shift along axis {place - 2}")[min(place, 2)]
