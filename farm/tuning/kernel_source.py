"""A kernel as it travels. It stands apart so that `farm serve`, which passes it on, need not import TVM."""

from dataclasses import dataclass


@dataclass(frozen=True)
class KernelSource:
    """A kernel before and after the default rule."""

    name: str
    calls: int
    digest: str
    unscheduled: str
    default: str
    default_digest: str
