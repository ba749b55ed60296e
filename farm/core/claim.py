"""A job's request for one lease of a device."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from farm.core.artifact import Artifact


@dataclass(frozen=True)
class Claim:
    device: str
    holder: str
    """The device stays reserved for it after the lease, until it claims again, lets go or falls silent."""
    user: str
    priority: int
    artifact: Artifact
    rehash: bool
    """Whether the files that the device already has are hashed, or only measured."""
    timeout_seconds: float
    cool_down_seconds: float = 0.0
    follows: bool = False
    """Whether it goes on with the round of the holder's last lease, and so passes the queue."""
    more: bool = False
    """Whether the round goes on after it."""
    log: Path | None = None
    """Where what the process prints is kept, on the controller."""
    despite_drain: bool = False
    beside: tuple[str, ...] = ()
    """The digests of the other bundles that it is interleaved with, which the device keeps meanwhile."""
