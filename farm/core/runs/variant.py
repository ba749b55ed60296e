"""One way to run a workload."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from farm.core.runs.workload import Compute, Schedule
from farm.registry import Engine


@dataclass(frozen=True)
class Variant:
    schedule: Schedule = Schedule.DEFAULT
    """Only TVM has others than the default."""
    engine: str = Engine.TVM
    """What compiles and runs it."""
    compute: Compute = Compute.FLOAT32
    kept: str | None = None
    """The run whose kept artifact is timed, in place of a new build."""
    threads: int | None = None
    """The number of threads, in place of the device's own. The artifact is the same for all."""
    settings: Mapping[str, str] = field(default_factory=dict, hash=False)
    """The engine's own settings. They are conditions of a result, and no part of the name."""
    keep_float: tuple[str, ...] = ()
    """The layers that a search has int8 leave in floats, beside the workload's own."""

    @property
    def name(self) -> str:
        """What people see and select it by, and what its series is called. Nothing parses it."""
        name = str(self.schedule if self.engine == Engine.TVM else self.engine)
        if self.compute != Compute.FLOAT32:
            name += f"+{self.compute}"
        if self.keep_float:
            name += f"+{len(self.keep_float)}float"
        if self.threads:
            name += f"+{self.threads}thread{'s' * (self.threads > 1)}"
        return f"{name}@{self.kept}" if self.kept else name


BASELINE = (Engine.ONNXRUNTIME, Compute.FLOAT32)
"""A search shows its choice beside its first job of this engine and precision."""
