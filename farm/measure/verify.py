"""Outputs against their reference. docs/timing.md states the rule for users.

An exported folder's `run` has the same rule in C: farm/toolchain/native/export/verify.c.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from farm.core.errors import WrongResult
from farm.core.runs.artifact import EXPECTED, Artifact, Reference
from farm.core.runs.deviations import deviations, title
from farm.core.system.parsing import despite_other_threads
from farm.measure.accuracy import Array, cosine
from farm.measure.rounded_layers import verify_layer

_FEWEST_FOR_SCALE = 8
"""Fewer small values than this can be chance."""
_APPROXIMATION_ROUNDINGS = 64
"""Functions such as erf and tanh are right to a few roundings of their largest result, not of each."""
_NOISE_SPREAD = 16
_LEAST_LIKELY = 1e-6


def saved_arrays(artifact: Artifact, prefix: str = "out") -> list[Array]:
    """Return the arrays of the artifact's EXPECTED whose names have this prefix, in order."""
    with np.load(artifact.folder / EXPECTED) as file:
        count = sum(name.startswith(prefix) for name in file.files)
        return despite_other_threads(lambda: [file[f"{prefix}_{n}"] for n in range(count)])


def verify(outputs: Sequence[Array], expected: Sequence[Array], reference: Reference) -> float:
    """The largest absolute error, if all outputs pass."""
    if len(outputs) != len(expected):
        raise WrongResult(f"there are {len(outputs)} outputs, but {reference.source} has {len(expected)}")
    names = reference.labels or [f"output {number}" for number in range(len(outputs))]
    noise = reference.noise or [()] * len(outputs)
    errors = (
        verify_layer(name, got, want, reference.tolerance)
        if number in reference.rounded
        else _verify_rounded(name, got, want, limits, reference)
        for number, (name, got, want, limits) in enumerate(zip(names, outputs, expected, noise, strict=True))
    )
    return max(errors, default=0.0)


def _verify_rounded(
    name: str, got: Array, want: Array, limits: Sequence[float], reference: Reference
) -> float:
    """What fails value by value can still be within the noise of a model that rounds coarsely."""
    try:
        return _verify(name, got, want, reference)
    except WrongResult:
        by_cosine = reference.least_cosine is not None and want.dtype.kind == "f"
        if not limits or by_cosine or got.shape != want.shape or not np.isfinite(got[got != want]).all():
            raise
    found = deviations(got, want)
    for place, (figure, limit) in enumerate(zip(found, limits, strict=True)):
        if not figure <= limit:
            raise WrongResult(
                f"{name} differs from {reference.source} by more than rounding explains: its {title(place)} "
                f"is {figure:.3g}, where the tolerance is {limit:.3g}"
            )
    return found[0]


def _verify(name: str, got: Array, want: Array, reference: Reference) -> float:
    if got.shape != want.shape:
        raise WrongResult(f"{name} has the shape {got.shape}, but {reference.source} gives {want.shape}")
    shape = got.shape
    got, want = got.ravel(), want.ravel()
    exact = got.dtype.kind in "biu" and want.dtype.kind in "biu"
    same = got == want
    if same.all():
        return 0.0
    wide = np.float64 if exact or got.dtype.itemsize > 4 else np.float32
    with np.errstate(invalid="ignore", over="ignore"):
        error = np.where(same, 0, np.abs(got.astype(wide, copy=False) - want.astype(wide, copy=False)))
    if exact or not np.isfinite(error).all():  # NaN never passes, not even where the reference has it too.
        allowed, wrong = np.zeros(error.shape, wide), ~same if exact else ~np.isfinite(error)
    elif reference.least_cosine is not None:
        _verify_cosine(name, got, want, reference.source, reference.least_cosine)
        return float(error.max())
    else:
        sizes = np.nan_to_num(np.abs(want.astype(wide, copy=False)), posinf=0)
        allowed, wrong = _judged(error, sizes, reference.tolerance, got.dtype)
    if not wrong.any():
        return float(error.max())
    worst = int(np.argmax(np.where(wrong, np.nan_to_num(error, nan=np.inf), -1)))
    place = [int(index) for index in np.unravel_index(worst, shape)]
    raise WrongResult(
        f"{name} differs from {reference.source} in {int(wrong.sum())} of {wrong.size} values: at {place} "
        f"it is {got[worst]:.6g} instead of {want[worst]:.6g}, an error of {error[worst]:.3g} where the "
        f"tolerance is {allowed[worst]:.3g}"
    )


def _verify_cosine(name: str, got: Array, want: Array, source: str, least: float) -> None:
    if (found := cosine(got, want)) < least:
        raise WrongResult(f"{name} has a cosine of {found:.6g} to {source}, where the tolerance is {least:g}")


def _judged(error: Array, sizes: Array, tolerance: float, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """What each value is allowed, and which are wrong. `sizes` are those of the expected values."""
    allowed = tolerance * sizes
    if not (wrong := error > allowed).any() or not tolerance:
        return allowed, wrong
    mean_size = float(np.sqrt(np.mean(np.square(sizes, dtype=np.float64))))
    # Large values that are exactly right, as a mask's are, say nothing of how the others were rounded.
    largest = float(sizes.max(where=(error > 0) | (sizes <= 1), initial=0))
    rounding = _APPROXIMATION_ROUNDINGS * float(np.finfo(dtype if dtype == np.float16 else np.float32).eps)
    floor = min(max(tolerance / 128, rounding), tolerance) * min(largest, 1.0, mean_size)
    allowed += max(tolerance * min(small_scale(sizes), 1.0, mean_size), floor)
    wrong = error > allowed
    if (
        wrong.any()
        and (error <= tolerance * sizes + tolerance * mean_size).all()
        and _cancelled(error, sizes, wrong, tolerance)
    ):
        wrong[:] = False
    return allowed, wrong


def small_scale(sizes: Array) -> float:
    """How large the values are among which the smallest ones belong.

    Of values that spread around zero by a scale s, a share of about m / s lies below a small m. If more do,
    they are of a smaller kind, whatever else the output holds. So this is the least m / share.
    """
    exponents = np.frexp(sizes[sizes > 0])[1]
    if not exponents.size:
        return 0.0
    below = np.cumsum(np.bincount(exponents - exponents.min()))
    with np.errstate(over="ignore"):
        bounds = np.ldexp(1.0, np.arange(exponents.min(), exponents.max() + 1))
        enough = below >= min(_FEWEST_FOR_SCALE, max(exponents.size // 2, 1))
        return float((bounds * exponents.size / below)[enough].min())


def _cancelled(error: Array, sizes: Array, wrong: Array, tolerance: float) -> bool:
    """Whether the wrong values are large sums that happen to be near zero, and carry those sums' rounding.

    Then the large values show errors like theirs, and there are no more of them than chance gives.
    """
    worst = float(error[wrong].max())
    larger = (sizes > worst / tolerance) & (error > 0)
    if not larger.any() or error[larger].max() < worst / _NOISE_SPREAD:
        return False
    by_chance = float(np.sum(worst / tolerance / sizes[larger], dtype=np.float64))
    return by_chance >= _LEAST_LIKELY and int(wrong.sum()) <= 3 * by_chance + 3
