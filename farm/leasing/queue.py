"""Who gets which device next: highest priority first, then first come."""

from __future__ import annotations

import bisect
import itertools
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from farm.core.lab.status import WAIT_BUCKETS, WaitingRequest


@dataclass(frozen=True)
class Grant:
    """Where to connect, and the one-time key to connect with."""

    host: str
    port: int
    ticket: str


@dataclass(eq=False)
class Offer:
    """A free device. It can stand under several keys, and is taken from all of them at once."""

    keys: tuple[str, ...]
    grant: Grant
    taken: Callable[[str], None]
    """Told the user that it went to."""


@dataclass(eq=False)
class Request:
    key: str
    user: str
    priority: int
    granted: Callable[[Grant], None]
    since: float = field(default_factory=time.monotonic)


class LeaseQueue:
    def __init__(self) -> None:
        # Dicts keep the order of arrival, so a pool's longest-idle device goes first.
        self._offers: dict[Offer, None] = {}
        self._requests: dict[Request, int] = {}
        self._arrivals = itertools.count()
        self.wait_counts = [0] * (len(WAIT_BUCKETS) + 1)
        self.wait_seconds = 0.0

    def offer(self, offer: Offer) -> None:
        waiting = [request for request in self._requests if request.key in offer.keys]
        if not waiting:
            self._offers[offer] = None
            return
        first = min(waiting, key=self._rank)
        del self._requests[first]
        self._match(offer, first)

    def withdraw(self, offer: Offer) -> None:
        self._offers.pop(offer, None)

    def request(self, request: Request) -> None:
        offer = next((offer for offer in self._offers if request.key in offer.keys), None)
        if offer is None:
            self._requests[request] = next(self._arrivals)
            return
        del self._offers[offer]
        self._match(offer, request)

    def cancel(self, request: Request) -> None:
        self._requests.pop(request, None)

    def free(self) -> Counter[str]:
        return Counter(key for offer in self._offers for key in offer.keys)

    def waiting(self) -> tuple[WaitingRequest, ...]:
        now = time.monotonic()
        ranked = sorted(self._requests, key=self._rank)
        return tuple(WaitingRequest(r.key, r.user, r.priority, now - r.since) for r in ranked)

    def _rank(self, request: Request) -> tuple[int, int]:
        return -request.priority, self._requests[request]

    def _match(self, offer: Offer, request: Request) -> None:
        waited = time.monotonic() - request.since
        self.wait_counts[bisect.bisect_left(WAIT_BUCKETS, waited)] += 1
        self.wait_seconds += waited
        offer.taken(request.user)
        request.granted(offer.grant)
