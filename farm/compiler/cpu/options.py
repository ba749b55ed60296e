"""The places where the rules choose among options that they have ranked, and tuning may overrule them."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Options:
    ranks: Mapping[str, int] = field(default_factory=dict)
    """Counted from 0. By a kind of choice, or by `KIND SITE` for one convolution or product."""
    inner_sites: dict[object, str] = field(default_factory=dict)
    """By its shapes, the convolution that one of Winograd's products belongs to."""

    def site(self, *described: object) -> str:
        """Like layers share one. TVM adds digits to the names of kernels, so it ends in a letter."""
        return (
            self.inner_sites.get(described)
            or f"at{hashlib.sha256(repr(described).encode()).hexdigest()[:6]}x"
        )

    def pick(self, kind: str, site: str, ranked: Sequence[T]) -> T:
        rank = self.ranks.get(f"{kind} {site}", self.ranks.get(kind, 0))
        return ranked[rank if rank < len(ranked) else 0]

    def tag(self, site: str) -> str:
        """For the names of its kernels, by which a search tells whose time they are."""
        return f"_{site}" if self.ranks else ""
