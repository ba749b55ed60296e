"""What all actors share: how they are pinged and configured."""

from __future__ import annotations

import asyncio
import contextlib
import os
import resource
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

USER_HOME = "FARM_USER_HOME"
"""Ray runs with a HOME of its own (see start.py); this variable holds the real one."""

Config = TypeVar("Config")


class Actor(Generic[Config]):
    """It keeps nothing that it cannot get back: after a restart the supervisor configures it anew."""

    config: Config

    def __init__(self, environment: Mapping[str, str]) -> None:
        """On the controller's node it is given the driver's environment; at a site, none."""
        os.environ["HOME"] = os.environ.get(USER_HOME, os.environ.get("HOME", "/"))
        os.environ.update(environment)
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536), most))
        self._version = -1
        self._configured = asyncio.Event()

    async def pid(self) -> int:
        return os.getpid()

    async def ping(self) -> tuple[int, Any]:
        """The version of its configuration, and what it has to tell the supervisor."""
        return self._version, self._report() if self._configured.is_set() else None

    async def configure(self, version: int, config: Config) -> None:
        self.config = config
        await self._apply()
        self._version = version
        self._configured.set()

    async def stop(self) -> None:
        """Let go of what would outlive the process."""

    async def _apply(self) -> None:
        """Bring itself in line with `config`."""

    def _report(self) -> Any:
        return None
