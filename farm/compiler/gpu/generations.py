"""What each of NVIDIA's architectures has, by the CUDA programming guide."""

from __future__ import annotations

from dataclasses import dataclass

from farm.core.lab.device import Backend
from farm.core.lab.platform import Platform

_FIRST_WITH_TENSOR_CORES = 70
_OTHER_MULTIPROCESSORS = 16


@dataclass(frozen=True)
class Generation:
    multiprocessors: int
    """Of a well-known GPU of this kind. It stands in for one that was not probed."""
    shared_kib: int
    """The most that a block can have on request."""
    resident_threads: int
    resident_blocks: int
    """Both on one multiprocessor."""


_GENERATIONS = {
    50: Generation(5, 48, 2048, 32),
    53: Generation(1, 48, 2048, 32),  # Jetson Nano
    60: Generation(56, 48, 2048, 32),  # P100
    62: Generation(2, 48, 2048, 32),  # Jetson TX2
    70: Generation(80, 96, 2048, 32),  # V100
    72: Generation(8, 96, 2048, 32),  # Jetson AGX Xavier
    75: Generation(40, 64, 1024, 16),  # T4
    80: Generation(108, 163, 2048, 32),  # A100
    86: Generation(82, 99, 1536, 16),  # RTX 3090
    87: Generation(16, 163, 1536, 16),  # Jetson AGX Orin
    89: Generation(128, 99, 1536, 24),  # RTX 4090
    90: Generation(132, 227, 2048, 32),  # H100
    100: Generation(148, 227, 2048, 32),  # B200
    110: Generation(20, 227, 1536, 24),  # Jetson AGX Thor
    120: Generation(170, 99, 1536, 24),  # RTX 5090
}


def of(platform: Platform) -> Generation:
    """For an architecture that is not listed, the one before it."""
    earlier = [number for number in _GENERATIONS if number <= _number(platform)]
    return _GENERATIONS[max(earlier, default=min(_GENERATIONS))]


def multiprocessors(platform: Platform) -> int:
    if platform.gpu is not None and platform.gpu.multiprocessors:
        return platform.gpu.multiprocessors
    return of(platform).multiprocessors if platform.backend is Backend.CUDA else _OTHER_MULTIPROCESSORS


def has_tensor_cores(platform: Platform) -> bool:
    return platform.backend is Backend.CUDA and _number(platform) >= _FIRST_WITH_TENSOR_CORES


def _number(platform: Platform) -> int:
    digits = str(platform.target.get("arch", "")).removeprefix("sm_").rstrip("af")
    return int(digits) if digits.isdecimal() else 0
