"""Which samples calibrate int8, which guide a search, and which give the final figure."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import numpy as np

from farm.core.runs.data import Part, part_sizes
from farm.workloads.tensors import Array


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
    calibrating, searching, _ = part_sizes(len(firsts))
    parts = np.full(len(fingerprints), Part.EVALUATION, np.uint8)
    parts[ranks < calibrating + searching] = Part.SEARCH
    parts[ranks < calibrating] = Part.CALIBRATION
    return parts, firsts[:calibrating].tolist()
