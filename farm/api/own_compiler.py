"""A fork server of this process's own, for what compiles without a farm."""

from __future__ import annotations

import atexit
import contextlib
from typing import TypeVar

from farm.api import own_leases
from farm.core.lab.device import Target
from farm.core.lab.platform import Platform
from farm.core.system.loop import Loop
from farm.engines.fork_server import ForkServer
from farm.engines.work import Work, resolving

T = TypeVar("T")

_fork_server = ForkServer()
atexit.register(_fork_server.close)


def resolve_target(target: Target | str, probed: Platform | None) -> Platform:
    return in_compiler(resolving(target, probed))


def in_compiler(work: Work[T]) -> T:
    """In another process, where TVM can crash, hang and log without taking the caller with it."""
    if work.heavy:
        own_leases.refuse_compiling()
    with contextlib.closing(Loop()) as loop:
        return loop.wait(_fork_server.do(work))
