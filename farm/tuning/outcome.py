"""What a search reports. Importing this does not import TVM."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from farm.core.errors import FarmError
from farm.core.lab.device import Target


@dataclass(frozen=True)
class RecordComparison:
    """Time with records ÷ time with the default rule, interleaved, on the device where that is highest."""

    ratio: float
    interval: tuple[float, float] | None


@dataclass(frozen=True)
class KernelTuning:
    name: str
    calls: int
    default_seconds: float | None
    best_seconds: float | None
    """Of its fastest trial, in any search. One quick measurement; `comparison` is the one to trust."""
    trials: int
    """In all searches so far."""
    uses_record: bool
    reason: str
    """Why `tuned` builds the default rule for it."""
    comparison: RecordComparison | None = None


@dataclass(frozen=True)
class Tuning:
    """One workload on one target."""

    workload: str
    devices: tuple[str, ...]
    target: Target = field(default_factory=dict)
    records: Path | None = None
    """The folder of the target's database."""
    trials: int = 0
    """Of this search, the failed ones included."""
    earlier_trials: int = 0
    trials_by_device: Mapping[str, int] = field(default_factory=dict)
    failures: Mapping[str, int] = field(default_factory=dict)
    """By status."""
    first_failures: Mapping[str, str] = field(default_factory=dict)
    """The first message of each status."""
    kernels: tuple[KernelTuning, ...] = ()
    """The costliest first."""
    comparison: RecordComparison | None = None
    """Of the whole workload, where any record beat the default rule."""
    seconds: float = 0.0
    warnings: tuple[str, ...] = ()
    error: str | None = None
    options: int = 0
    """In how many places `tuned` takes another of the default rules' own options."""
    options_comparison: RecordComparison | None = None
    """Of the whole workload with this search's best options, against what `tuned` had before."""


@dataclass(frozen=True)
class TuningProgress:
    workload: str
    activity: str
    done: int
    trials: int
    failed: int
    kernel: KernelTuning | None
    """The one being worked on."""
    seconds_left: float | None


class TuningFailed(FarmError):
    """At least one of `tunings` has an error. The others are complete."""

    def __init__(self, tunings: Sequence[Tuning]) -> None:
        failed = [tuning for tuning in tunings if tuning.error]
        super().__init__("\n".join(f"{t.workload} on {', '.join(t.devices)}: {t.error}" for t in failed))
        self.tunings = list(tunings)


class TuningInterrupted(KeyboardInterrupt):
    """Ctrl-C during a search. Every trial that had ended is in the database."""

    def __init__(self, tunings: Sequence[Tuning]) -> None:
        super().__init__()
        self.tunings = list(tunings)
