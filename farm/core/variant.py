"""One way to run a workload. Its name is stored, shown and selected wherever a schedule's is."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from farm.core.workload import Schedule


@dataclass(frozen=True)
class Variant:
    schedule: Schedule = Schedule.DEFAULT
    engine: Literal["tvm"] = "tvm"
    """What compiles and runs it."""
    compute: Literal["float32"] = "float32"
    """`float32` stands for the workload in the types that it has."""
    kept: str | None = None
    """The run whose kept artifact is timed, in place of a new build."""

    @property
    def name(self) -> str:
        return f"{self.schedule}@{self.kept}" if self.kept else str(self.schedule)

    @classmethod
    def named(cls, name: str) -> Variant:
        schedule, _, kept = name.partition("@")
        return cls(Schedule(schedule), kept=kept or None)
