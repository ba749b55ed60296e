"""How near outputs are to their reference, as single figures."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farm.core.errors import WrongResult
from farm.core.runs.artifact import Reference
from farm.core.runs.result import Accuracy

Array = NDArray[Any]

WORST_DB = -99.0
"""The ratio of an output that is all noise, since JSON has no infinity."""


def judged(reference: Reference, outputs: Sequence[Array], expected: Sequence[Array]) -> Accuracy | None:
    """Return the accuracy on the samples that count, or raise if any sample misses the required cosine.

    A sample that calibrated the model flatters it, so it gives no figure, but it can still show a loss.
    """
    found = over_samples(outputs, expected, reference.is_network)
    if not reference.from_float:
        if (
            (least := reference.least_cosine) is not None
            and found.cosine is not None
            and found.cosine < least
        ):
            raise WrongResult(
                f"its worst sample has a cosine of {found.cosine:.6g} to the reference, where the tolerance "
                f"is {least:g}"
            )
        return found
    require(found, reference.least_accuracy)
    if not (held_out := list(reference.held_out)):
        return None
    got, want = ([stack[held_out] for stack in stacks] for stacks in (outputs, expected))
    found = over_samples(got, want, reference.is_network)
    require(found, reference.least_accuracy)
    return found


def accuracy(outputs: Sequence[Array], expected: Sequence[Array], is_network: bool) -> Accuracy:
    """Return the figures of one call's worst floating-point output."""
    floats = _floats(outputs, expected)
    return _worst(floats, floats[0] if is_network and len(floats) == 1 else None)


def over_samples(outputs: Sequence[Array], expected: Sequence[Array], is_network: bool) -> Accuracy:
    """Return the figures of the worst output of the worst sample. Samples are stacked on a first axis."""
    floats = _floats(outputs, expected)
    # The cosine of a single value is only its sign, so such an output is one vector over the samples.
    pairs = [
        pair
        for got, want in floats
        for pair in ([(got, want)] if want[0].size == 1 else zip(got, want, strict=True))
    ]
    if not (is_network and len(floats) == 1 and floats[0][1].ndim > 1):
        return _worst(pairs, None)
    return _worst(pairs, (np.concatenate(floats[0][0]), np.concatenate(floats[0][1])))


def require(found: Accuracy, least_cosine: float | None) -> None:
    """Raise unless a lower precision has the cosine to the float model that is required of it."""
    if least_cosine is None:
        return
    if found.cosine is None:
        raise WrongResult(
            f"its tolerance is a cosine of {least_cosine:g}, but it has no floating-point output to take one "
            "of; export the model with its scores as an output"
        )
    if not found.cosine >= least_cosine:
        raise WrongResult(
            f"on its worst sample, its cosine to the float model is {found.cosine:.6g}, where the tolerance "
            f"is {least_cosine:g}; `farm explain` with the same --compute names the layers that lose most"
        )


def cosine(got: Array, want: Array) -> float:
    """Return the cosine similarity. It is 0 for a NaN, a wrong infinity, or zeros on only one side."""
    if (finite := _finite(got, want)) is None:
        return 0.0
    if np.array_equal(*finite):
        return 1.0
    if not all(values.any() for values in finite):
        return 0.0
    ours, theirs = (values / np.abs(values).max() for values in finite)  # So that no square overflows.
    return min(_dot(ours, theirs) / math.sqrt(_dot(ours, ours) * _dot(theirs, theirs)), 1.0)


def _floats(outputs: Sequence[Array], expected: Sequence[Array]) -> list[tuple[Array, Array]]:
    pairs = zip(outputs, expected, strict=True)
    return [(got, want) for got, want in pairs if want.dtype.kind == "f" and want.size]


def _worst(pairs: Sequence[tuple[Array, Array]], scores: tuple[Array, Array] | None) -> Accuracy:
    return Accuracy(
        _least(cosine(*pair) for pair in pairs),
        _least(_sqnr_db(*pair) for pair in pairs),
        _top1_agreement(*scores) if scores else None,
    )


def _sqnr_db(got: Array, want: Array) -> float | None:
    if (finite := _finite(got, want)) is None:
        return WORST_DB
    if np.array_equal(*finite):
        return None
    largest = max(np.abs(values).max() for values in finite)
    ours, theirs = (values / largest for values in finite)
    signal, noise = _dot(theirs, theirs), _dot(ours - theirs, ours - theirs)
    if not signal:
        return WORST_DB
    return max(10 * (math.log10(signal) - math.log10(noise)), WORST_DB) if noise else None


def _top1_agreement(got: Array, want: Array) -> float | None:
    """Scores are one row for each input, perhaps with further dimensions of 1."""
    if want.ndim < 2 or want.shape[1] < 2 or math.prod(want.shape[2:]) != 1:
        return None
    return float(np.mean((got.argmax(axis=1) == want.argmax(axis=1)) & ~np.isnan(got).any(axis=1)))


def _finite(got: Array, want: Array) -> tuple[Array, Array] | None:
    """Return both without the infinities that they share, or None if either has any other or a NaN."""
    finite = np.isfinite(got) & np.isfinite(want)
    if not (finite | (got == want)).all():
        return None
    return got[finite].astype(np.float64), want[finite].astype(np.float64)


def _dot(first: Array, second: Array) -> float:
    # Not through BLAS, whose threads spin on afterwards, beside a timing on this machine.
    return float(np.einsum("i,i", first, second))


def _least(values: Iterable[float | None]) -> float | None:
    return min((value for value in values if value is not None), default=None)
