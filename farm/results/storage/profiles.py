"""A profile as it is stored, for the reports of runs that timed the same code."""

from __future__ import annotations

import json
from dataclasses import dataclass

from farm.core.runs.artifact import Kernel
from farm.core.runs.layer_times import LayerTime


@dataclass(frozen=True)
class StoredProfile:
    key: str
    taken_at: float
    whole_seconds: float
    kernels: tuple[tuple[Kernel, float], ...]
    """Each with the time of one call, the costliest first."""
    warnings: tuple[str, ...] = ()
    layers: tuple[LayerTime, ...] = ()


def profile_key(device: str, variant: str, artifact: str) -> str:
    return json.dumps([device, variant, artifact])
