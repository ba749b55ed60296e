"""Finds which outputs of a model with random operators vary, and inputs on which none does."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

import numpy as np

from farm.workloads.tensors import Array

Run = Callable[[Sequence[Array]], Sequence[Array]]

MOST_SETTINGS = 8
"""A float input with no more values than this may hold the scale of the noise."""
_MOST_DRAWS, _ENOUGH_SECONDS = 32, 0.5


def varying_outputs(run: Run, inputs: Sequence[Array]) -> tuple[int, ...]:
    """A small output can come out the same by chance, so a quick model is called many times."""
    first, varying, start = run(inputs), set[int](), time.process_time()
    for _ in range(_MOST_DRAWS):
        pairs = enumerate(zip(first, run(inputs), strict=True))
        varying |= {number for number, pair in pairs if not np.array_equal(*pair, equal_nan=True)}
        if len(varying) == len(first) or time.process_time() - start > _ENOUGH_SECONDS:
            break
    return tuple(sorted(varying))


def without_noise(run: Run, inputs: Sequence[Array]) -> list[Array] | None:
    """Return the inputs with zeros for just those settings that scale the noise, if the model has such."""
    settings = [
        n for n, array in enumerate(inputs) if array.dtype.kind == "f" and array.size <= MOST_SETTINGS
    ]
    quiet = [np.zeros_like(array) if n in settings else array for n, array in enumerate(inputs)]
    if not settings or not _is_steady(run, quiet):
        return None
    for number in settings:
        for place in np.ndindex(inputs[number].shape):
            quiet[number][place] = inputs[number][place]
            if not _is_steady(run, quiet):
                quiet[number][place] = 0
    return quiet


def _is_steady(run: Run, inputs: Sequence[Array]) -> bool:
    try:
        return not varying_outputs(run, inputs)
    except Exception:  # The model need not take these values, and the runtimes' errors share no base.
        return False
