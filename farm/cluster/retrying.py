"""Calls that outlast an actor's restart, but not for ever."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from farm.core.errors import WorkerLost

PATIENCE_SECONDS = 45.0
"""How long actors may keep failing before a call gives up on them."""
MOST_OUTAGES = 3
"""An attempt that lasts longer than that begins a new outage. Its own work may be what kills the actor."""
PAUSE_SECONDS = 0.5

T = TypeVar("T")


async def outlasting(
    attempt: Callable[[], Awaitable[T]], give_up: Callable[[WorkerLost], Exception], check: Callable[[], None]
) -> T:
    """`check` is called all along, and raises to stop waiting."""
    deadline, outages = 0.0, 0
    while True:
        start = time.monotonic()
        try:
            return await watched(attempt(), check)
        except WorkerLost as error:
            now = time.monotonic()
            if not outages or now - start > PATIENCE_SECONDS:
                deadline, outages = now + PATIENCE_SECONDS, outages + 1
            if now > deadline or outages > MOST_OUTAGES:
                raise give_up(error) from None
        check()
        await asyncio.sleep(PAUSE_SECONDS)


async def watched(work: Awaitable[T], check: Callable[[], None]) -> T:
    task = asyncio.ensure_future(work)
    try:
        while not (await asyncio.wait([task], timeout=PAUSE_SECONDS))[0]:
            check()
        return task.result()
    finally:
        task.cancel()
