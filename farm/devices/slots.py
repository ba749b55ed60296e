"""A limit on how many devices do one step on the same machine at once."""

from __future__ import annotations

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Hashable


class Slots:
    def __init__(self, at_once: int, longest_seconds: float) -> None:
        """A slot is freed after `longest_seconds`, so that devices do not wait out each other's time-outs."""
        self._at_once = at_once
        self._longest_seconds = longest_seconds
        self._free: weakref.WeakValueDictionary[Hashable, asyncio.Semaphore] = weakref.WeakValueDictionary()

    @contextlib.asynccontextmanager
    async def taken(self, machine: Hashable) -> AsyncIterator[None]:
        loop = asyncio.get_running_loop()
        free = self._free.setdefault((loop, machine), asyncio.Semaphore(self._at_once))
        await free.acquire()
        with contextlib.ExitStack() as held:
            held.callback(free.release)
            held.callback(loop.call_later(self._longest_seconds, held.close).cancel)
            yield
