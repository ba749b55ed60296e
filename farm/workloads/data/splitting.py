"""Which samples calibrate int8, which guide a search, and which give the final figure."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence

import numpy as np

from farm.core.runs.data import Part
from farm.workloads.tensors import Array

_FEWEST_CALIBRATING, _MOST_CALIBRATING, _CALIBRATING_SHARE = 16, 64, 1 / 8
_MOST_SEARCHING, _SEARCHING_SHARE = 256, 1 / 4


def fingerprint(sample: Sequence[Array]) -> int:
    digest = hashlib.sha256()
    for array in sample:
        digest.update(array.tobytes())
    return int.from_bytes(digest.digest()[:8])


def split(fingerprints: Array) -> tuple[Array, list[int]]:
    """Return each sample's `Part`, and the numbers of the distinct ones that calibrate.

    Samples are taken in the order of their fingerprints. So a repeated one cannot be in two parts, and it
    does not matter that files are often sorted by class or by source.
    """
    _, firsts, ranks = np.unique(fingerprints, return_index=True, return_inverse=True)
    wanted = min(max(int(len(firsts) * _CALIBRATING_SHARE), _FEWEST_CALIBRATING), _MOST_CALIBRATING)
    calibrating = min(wanted, math.ceil(len(firsts) / 2))
    rest = len(firsts) - calibrating
    searching = min(max(int(rest * _SEARCHING_SHARE), int(rest > 1)), _MOST_SEARCHING)
    parts = np.full(len(fingerprints), Part.EVALUATION, np.uint8)
    parts[ranks < calibrating + searching] = Part.SEARCH
    parts[ranks < calibrating] = Part.CALIBRATION
    return parts, firsts[:calibrating].tolist()
