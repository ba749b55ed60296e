"""A user's Python runs in a fork, perhaps of a standing farm, but as if in the user's own process."""

from __future__ import annotations

import os
import site
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

GIT_SECONDS = 10.0


@dataclass(frozen=True)
class Surroundings:
    """What a user's Python can see of the process that asks for it to be run."""

    environment: Mapping[str, str]
    folder: Path
    import_path: tuple[str, ...]

    @classmethod
    def here(cls) -> Surroundings:
        return cls(dict(os.environ), Path.cwd(), tuple(sys.path))

    def adopt(self) -> None:
        """For good, so only in a fork."""
        os.environ.clear()
        os.environ.update(self.environment, ORT_DISABLE_TELEMETRY="1")
        os.chdir(self.folder)
        sys.path[:] = self.import_path
        sys.path_importer_cache.clear()
        _distrust_bytecode()


def _distrust_bytecode() -> None:
    """Python trusts `__pycache__` after an edit that keeps a file's size and second. Packages keep theirs."""
    installed = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    stats = SourceFileLoader.path_stats

    def path_stats(self: SourceFileLoader, path: str) -> Mapping[str, Any]:
        if not path.startswith(installed):
            raise OSError  # The documented way to have a loader read the source.
        return stats(self, path)

    SourceFileLoader.path_stats = path_stats  # type: ignore[method-assign]


def current_commit() -> str | None:
    """Of the working folder, with `-dirty` if a tracked file differs from it."""
    if (given := os.environ.get("FARM_COMMIT")) is not None:
        return given or None

    def git(*arguments: str) -> bytes:
        command = ["git", "--no-optional-locks", *arguments]
        return subprocess.check_output(
            command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=GIT_SECONDS
        )

    try:
        commit = git("rev-parse", "--verify", "HEAD").decode().strip()
        return f"{commit}-dirty" if git("status", "--porcelain", "--untracked-files=no") else commit
    except (OSError, subprocess.SubprocessError):
        return None
