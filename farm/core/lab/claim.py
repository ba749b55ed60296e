"""A job's request for one lease of a device."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from farm.core.runs.artifact import Artifact


@dataclass(frozen=True)
class Turn:
    """A lease's place in a round of interleaved jobs."""

    follows: bool = False
    """Whether it goes on with the round of the holder's last lease, and so passes the queue."""
    more: bool = False
    """Whether the round goes on after it."""
    beside: tuple[str, ...] = ()
    """The digests of the other jobs' bundles, which the device keeps meanwhile."""
    cool_down_seconds: float = 0.0


ALONE = Turn()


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
    turn: Turn = ALONE
    log: Path | None = None
    """Where what the process prints is kept, on the controller."""
    despite_drain: bool = False
