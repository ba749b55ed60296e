"""The bridge between blocking code and an event loop on a thread of its own."""

from __future__ import annotations

import asyncio
import logging
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from farm.core.errors import FarmError, WorkerLost

T = TypeVar("T")

_EXPECTED = (FarmError, WorkerLost, ConnectionError, asyncio.CancelledError)

log = logging.getLogger("farm")


class Loop:
    def __init__(self, name: str = "farm") -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.set_exception_handler(_report)
        self._thread = threading.Thread(target=self._loop.run_forever, name=name, daemon=True)
        self._thread.start()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        if self._loop.is_closed():
            work.close()
            raise FarmError("this Fleet is closed; use it inside its `with` block, or connect again")
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        """Ctrl-C cancels the work."""
        if threading.current_thread() is self._thread:
            work.close()
            raise FarmError("a Fleet cannot be called from `on_output`, which its command is waiting for")
        future = self.start(work)
        try:
            return future.result()
        finally:
            future.cancel()

    def cancel_all(self) -> None:
        self.wait(_cancel_others())

    def close(self) -> None:
        self.cancel_all()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


def _report(_loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Work that was given up on ends in the farm's usual errors. Any other is a fault that must be seen."""
    error = context.get("exception")
    expected = error is None or isinstance(error, _EXPECTED)
    log.log(logging.DEBUG if expected else logging.ERROR, "%s: %r", context["message"], error)


async def _cancel_others() -> None:
    if others := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in others:
            task.cancel()
        await asyncio.wait(others, timeout=1)
