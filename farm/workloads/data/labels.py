"""Checks labels against the model that they are for."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from farm.core.errors import BadSamples
from farm.core.runs.classes import class_scores
from farm.workloads.tensors import Array

_MOST_NAMED = 5
_OWN = "give a `metric` of your own, as FILE.py:FUNCTION"


def as_array(labels: Sequence[Any]) -> Array:
    """Return the labels stacked, with texts as numbers if all of them are."""
    stacked = np.array(labels)
    for dtype in (np.int64, np.float64) if stacked.dtype.kind in "US" else ():
        with contextlib.suppress(ValueError, OverflowError):
            return stacked.astype(dtype)
    return stacked


def require_scores(outputs: Sequence[Array]) -> Array:
    if (scores := class_scores(outputs)) is None:
        shapes = ", ".join(f"{output.dtype}{list(output.shape)}" for output in outputs)
        raise BadSamples(f"the model gives {shapes}, and not a row of scores for each item; {_OWN}")
    return scores


def as_classes(labels: Array, names: Sequence[str], outputs: Sequence[Array]) -> Array:
    """Return labels as the numbers of classes, which named classes take in the order of their names."""
    items, classes = require_scores(outputs).shape
    if labels[0].size != items:
        raise BadSamples(
            f"each sample has {labels[0].size} values as its label, but the model scores {items} at a time; "
            f"give the number of each one's class, or {_OWN}"
        )
    if labels.dtype.kind in "US":
        distinct, numbers = np.unique(labels, return_inverse=True)
        names, labels = distinct.tolist(), numbers.reshape(labels.shape)
    if names and len(names) != classes:
        some = ", ".join(map(str, names[:_MOST_NAMED]))
        raise BadSamples(
            f"it names {len(names)} classes ({some}), but the model scores {classes}, so their order cannot "
            "tell which is which; name each by its number, from 0"
        )
    if (wrong := labels[~np.isin(labels, np.arange(classes))]).size:
        raise BadSamples(
            f"it has the label {wrong[0]}, but the model's classes are 0 to {classes - 1}; or {_OWN}"
        )
    return labels.astype(np.int64)
