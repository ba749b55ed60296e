"""What a run was asked to do. It is stored, so that the run can be resumed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from farm.core.errors import InputError
from farm.core.lab.channel import WAIT_SECONDS
from farm.core.runs.limits import Limits
from farm.core.runs.result import Result, Unpaired
from farm.core.runs.variant import Variant
from farm.core.runs.workload import Compute, ScenarioSettings, Schedule, Workload


@dataclass(frozen=True)
class Sampling:
    """When to stop timing a job. Each process is one lease."""

    precision: float = 0.02
    """Stop once the median's 95% interval reaches no further than this fraction either side."""
    budget_seconds: float = 5.0
    """Or once this much device time is spent."""
    min_processes: int = 5
    """Before `precision` counts. The budget can end a slow job after fewer, but after two at least."""
    max_processes: int = 40
    cold_cache: bool = False

    @property
    def is_exact(self) -> bool:
        """Whether it asks for a certain number of processes. A gate takes that as the least."""
        return self.min_processes == self.max_processes


@dataclass(frozen=True)
class RunOptions:
    timeout_seconds: float = 600.0
    """For each lease, from getting the device."""
    build_timeout_seconds: float = 900.0
    cool_down_seconds: float = 60.0
    """The longest that a job waits, in all, for a hot device."""
    reconnect_seconds: float = 60.0
    """How long a device that was lost mid-run is given to come back."""
    priority: int = 1
    sampling: Sampling = Sampling()
    rebuild: bool = False
    """Whether to compile what the cache already has."""
    max_wait_seconds: float = WAIT_SECONDS
    """The longest that a job waits at a stretch for a device that someone else is using."""
    allow_undecided: bool = False
    """Whether the command exits with 0 if its gate cannot decide."""

    def __post_init__(self) -> None:
        for name in ("timeout_seconds", "build_timeout_seconds"):
            if not getattr(self, name) > 0:
                raise InputError(f"{name} must be above 0, not {getattr(self, name)}")
        if self.max_wait_seconds > WAIT_SECONDS:
            raise InputError(f"a wait for a device can last {WAIT_SECONDS / 3600:g} hours at the most")


@dataclass(frozen=True)
class Job:
    number: int
    """Its place in the run, from 0."""
    device: str
    workload: Workload
    variant: Variant


@dataclass(frozen=True)
class Search:
    """A run with this adds jobs as it goes, to find the fastest variant within the limits on each device."""

    limits: Limits
    engines: Mapping[str, Mapping[str, str]]
    """Each with its settings."""
    schedules: tuple[Schedule, ...]
    computes: tuple[Compute, ...]
    threads: tuple[int, ...] = ()
    """Without any, the search chooses."""


@dataclass(frozen=True)
class Plan:
    jobs: tuple[Job, ...]
    options: RunOptions = RunOptions()
    label: str | None = None
    inventory: str | None = None
    """The inventory file's absolute path."""
    commit: str | None = None
    against: str | None = None
    """The newest of the runs whose kept artifacts are timed beside the new ones."""
    regression_percent: float | None = None
    """How much slower than those a job may be."""
    kept_limit_bytes: float = 0.0
    """The room for all kept artifacts. With none, this run keeps none."""
    scenario: ScenarioSettings = field(default_factory=dict)
    unpaired: Unpaired = field(default_factory=Unpaired)
    search: Search | None = None


@dataclass(frozen=True)
class Progress:
    run: str
    done: int
    jobs: int
    activities: Mapping[str, str]
    """What each busy device is doing."""
    new_results: tuple[Result, ...]
    ended: bool
    waiting: str | None = None
    """What holds the whole run up."""
