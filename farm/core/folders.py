"""Where the farm keeps things on the controller."""

from __future__ import annotations

import os
from pathlib import Path

import platformdirs

MACHINE_LOCK = "/tmp/tvm-farm.lock"
"""On devices and the controller alike. A fixed path, so that it holds across logins and farms."""


def home() -> Path:
    """Results and state."""
    return _folder("FARM_HOME", platformdirs.user_data_path("tvm-farm"))


def store() -> Path:
    return home() / "results.db"


def records() -> Path:
    """Tuning records."""
    return home() / "tuning"


def cache() -> Path:
    """What can be built again."""
    return _folder("FARM_CACHE", platformdirs.user_cache_path("tvm-farm"))


def _folder(variable: str, default: Path) -> Path:
    return Path(os.environ.get(variable) or default).expanduser().absolute()
