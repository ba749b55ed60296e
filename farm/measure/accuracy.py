"""How near outputs are to their reference, as single figures."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farm.core.artifact import Reference
from farm.core.errors import WrongResult
from farm.core.result import Accuracy

Array = NDArray[Any]


def measured(
    reference: Reference,
    outputs: Sequence[Array],
    expected: Sequence[Array],
    on_samples: Callable[[], list[Array]],
    saved: Callable[[str], list[Array]],
) -> Accuracy | None:
    """Return the accuracy over the artifact's samples, or else that of the outputs that were verified."""
    if not reference.samples:
        return accuracy(outputs, expected, reference.is_network)
    found = over_samples(on_samples(), saved("sample_out"), reference.is_network)
    require(found, reference.least_accuracy)
    return found


def accuracy(outputs: Sequence[Array], expected: Sequence[Array], is_network: bool) -> Accuracy:
    floats = [(got, want) for got, want in zip(outputs, expected, strict=True) if want.dtype.kind == "f"]
    return Accuracy(
        _least(cosine(*pair) for pair in floats),
        _least(_sqnr_db(*pair) for pair in floats),
        _top1_agreement(*floats[0]) if is_network and len(floats) == 1 else None,
    )


def over_samples(outputs: Sequence[Array], expected: Sequence[Array], is_network: bool) -> Accuracy:
    """Each output is stacked on a new first axis. The samples count as one larger batch."""
    got, want = (
        [np.concatenate(stack) if stack.ndim > 1 else stack for stack in each] for each in (outputs, expected)
    )
    return accuracy(got, want, is_network)


def require(found: Accuracy, least_cosine: float | None) -> None:
    if least_cosine is not None and not (found.cosine or 0.0) >= least_cosine:
        raise WrongResult(
            f"it computes what this precision should, but its cosine to the float model is "
            f"{found.cosine or 0.0:.6g}, where the tolerance is {least_cosine:g}; "
            "`farm explain` with the same --compute names the layers that lose most"
        )


def cosine(got: Array, want: Array) -> float | None:
    ours, theirs = _finite(got, want)
    lengths = math.sqrt(_dot(ours, ours) * _dot(theirs, theirs))
    return min(_dot(ours, theirs) / lengths, 1.0) if lengths else None


def _sqnr_db(got: Array, want: Array) -> float | None:
    ours, theirs = _finite(got, want)
    error = ours - theirs
    signal, noise = _dot(theirs, theirs), _dot(error, error)
    return 10 * math.log10(signal / noise) if signal and noise else None


def _top1_agreement(got: Array, want: Array) -> float | None:
    """Scores are one row for each input, perhaps with further dimensions of 1."""
    if want.ndim < 2 or want.shape[1] < 2 or math.prod(want.shape[2:]) != 1 or not want.size:
        return None
    return float(np.mean(got.argmax(axis=1) == want.argmax(axis=1)))


def _finite(got: Array, want: Array) -> tuple[Array, Array]:
    finite = np.isfinite(want)
    return got[finite].astype(np.float64), want[finite].astype(np.float64)


def _dot(first: Array, second: Array) -> float:
    # Not through BLAS, whose threads spin on afterwards, beside a timing on this machine.
    return float(np.einsum("i,i", first, second))


def _least(values: Iterable[float | None]) -> float | None:
    return min((value for value in values if value is not None), default=None)
