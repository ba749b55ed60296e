"""The built-in engines. Each has a file here, and a line in `farm.registry`."""

from __future__ import annotations

from pathlib import Path
from typing import Protocol

from farm.core.runs.artifact import Artifact, BuildRequest, EngineRuntime


class Engine(Protocol):
    @property
    def rounds_results(self) -> bool:
        """Say whether a convolution runs in integers only if its result is rounded to 8 bits too."""
        return False

    def refuse(self, request: BuildRequest) -> None:
        """Raise `Unsupported`, with the reason, for what the engine cannot run."""

    def build(self, request: BuildRequest, key: str, folder: Path) -> Artifact:
        """Fill an empty folder with what a device needs to run and verify the workload."""

    def runtime(self, arch: str) -> EngineRuntime | None:
        """Return the libraries that its artifacts run on, or None if the agent has them already."""
