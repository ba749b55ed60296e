"""One way to run a workload. Its name is stored, shown and selected wherever a schedule's is."""

from __future__ import annotations

import re
from dataclasses import dataclass

from farm.core.workload import Compute, Engine, Schedule

_NAME = re.compile(r"([^+@]*)(?:\+(b?float16|int8))?(?:\+([1-9][0-9]*)threads?)?(?:@(.+))?")


@dataclass(frozen=True)
class Variant:
    schedule: Schedule = Schedule.DEFAULT
    """Only TVM has others than the default."""
    engine: Engine = Engine.TVM
    """What compiles and runs it."""
    compute: Compute = Compute.FLOAT32
    kept: str | None = None
    """The run whose kept artifact is timed, in place of a new build."""
    threads: int | None = None
    """In place of the device's own number. The artifact is the same for all."""

    @property
    def name(self) -> str:
        name = str(self.schedule if self.engine == Engine.TVM else self.engine)
        if self.compute != Compute.FLOAT32:
            name += f"+{self.compute}"
        if self.threads:
            name += f"+{self.threads}thread{'s' * (self.threads > 1)}"
        return f"{name}@{self.kept}" if self.kept else name

    @classmethod
    def named(cls, name: str) -> Variant:
        if not (parts := _NAME.fullmatch(name)):
            raise ValueError(f"{name!r} names no variant")
        first, compute, threads, kept = parts.groups()
        rest = (Compute(compute or Compute.FLOAT32), kept, int(threads) if threads else None)
        if first in list(Schedule):
            return cls(Schedule(first), Engine.TVM, *rest)
        return cls(Schedule.DEFAULT, Engine(first), *rest)
