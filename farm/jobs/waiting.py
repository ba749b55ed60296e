"""Tells what holds a step up, and gives up on it after the user's limit."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from farm.core.errors import Unreachable
from farm.core.runs.job import RunOptions

ASK_SECONDS = 1.0

T = TypeVar("T")

log = logging.getLogger("farm")


@dataclass
class Wait:
    options: RunOptions
    text: str | None = None
    """While it is held up."""

    async def through(self, step: Awaitable[T], hindrance: Callable[[], Awaitable[str | None]]) -> T:
        """Only the time in which there is a `hindrance` counts as waiting."""
        task, since = asyncio.ensure_future(step), time.monotonic()
        try:
            while not (await asyncio.wait([task], timeout=ASK_SECONDS))[0]:
                found, before = await hindrance(), self.text
                self.text = found and f"waiting for {found}"
                if self.text is None:
                    since = time.monotonic()
                elif time.monotonic() - since > (limit := self.options.max_wait_seconds) and not task.done():
                    raise Unreachable("waited", f"gave up after {limit:g} s of {self.text}; see --max-wait")
                elif self.text != before:
                    log.info("%s", self.text)
            return task.result()
        finally:
            self.text = None
            task.cancel()
