"""Typed calls to an actor: `host.call(HostActor.poll, name)`, which mypy checks and an editor can follow."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError

from farm.cluster.actor import Actor
from farm.core.errors import FarmStopped, WorkerLost

ASK_EVERY_SECONDS = 3.0
SILENCE_SECONDS = 25.0
"""Longer than the supervisor takes to notice a frozen actor."""

A = TypeVar("A", bound=Actor[Any], covariant=True)
P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class Remote(Generic[A]):
    _handle: Any

    async def call(
        self, method: Callable[Concatenate[A, P], Awaitable[T]], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Waits for as long as the actor shows signs of life. Ray would wait for a lost node for ever."""
        pending = asyncio.ensure_future(self.ask(method, *args, **kwargs))
        try:
            while not (await asyncio.wait([pending], timeout=ASK_EVERY_SECONDS))[0]:
                alive = asyncio.ensure_future(self.ask(Actor.pid))
                alive.add_done_callback(_retrieve)
                try:
                    done, _ = await asyncio.wait(
                        [pending, alive], timeout=SILENCE_SECONDS, return_when=asyncio.FIRST_COMPLETED
                    )
                finally:
                    alive.cancel()
                if not done:
                    raise WorkerLost(f"no answer within {SILENCE_SECONDS:g} s")
            return pending.result()
        finally:
            pending.cancel()

    async def ask(
        self, method: Callable[Concatenate[A, P], Awaitable[T]], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """As `call`, but it waits however long the actor is silent."""
        # Ray goes on to fill in the future that it made, and complains if that was cancelled.
        future: asyncio.Future[T] = asyncio.wrap_future(self._send(method.__name__, *args, **kwargs).future())
        future.add_done_callback(_retrieve)
        try:
            return await asyncio.shield(future)
        except RayTaskError as error:
            raise error.cause from None
        except RayError as error:
            raise WorkerLost(type(error).__name__) from None

    def tell(
        self, method: Callable[Concatenate[A, P], Awaitable[object]], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Without waiting for the answer."""
        self._send(method.__name__, *args, **kwargs)

    def kill(self, restart: bool) -> None:
        require_ray()
        ray.kill(self._handle, no_restart=not restart)

    def _send(self, method: str, /, *args: object, **kwargs: object) -> Any:
        require_ray()
        return getattr(self._handle, method).remote(*args, **kwargs)


def has_site(site: str) -> bool:
    """Say whether a node of that site is alive. Ray takes about 15 s to notice that one has died."""
    require_ray()
    return f"site:{site}" in ray.cluster_resources()


def require_ray() -> None:
    """A call after Ray has been shut down would start another, with none of the settings of start.py."""
    if not ray.is_initialized():
        raise FarmStopped("the farm has stopped; `farm resume` continues a run")


def _retrieve(done: asyncio.Future[Any]) -> None:
    """The caller may have given up by now, and asyncio would then report the error as unseen."""
    if not done.cancelled():
        done.exception()
