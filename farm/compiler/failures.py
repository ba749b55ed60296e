"""Failures of the compiler's own rules. The build goes on with slower code, and its result says so.

A rule that does not apply returns None, so whatever a rule raises is a bug.
"""

from __future__ import annotations

import contextlib
import os
import traceback
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from farm.core.runs.stages import sentence

STRICT = "FARM_STRICT_RULES"
"""The environment variable that makes a rule's failure end the build, as it does in the tests."""

_COMPILER = Path(__file__).parent


@dataclass(frozen=True)
class Failure:
    subject: str
    """What was being compiled, such as "its kernel softmax"."""
    cause: str


_collecting: ContextVar[tuple[str, list[Failure]]] = ContextVar("collecting")


@contextlib.contextmanager
def collected(subject: str, into: list[Failure]) -> Iterator[None]:
    """Add to `into` each failure that is `survived` meanwhile."""
    token = _collecting.set((subject, into))
    try:
        yield
    finally:
        _collecting.reset(token)


@contextlib.contextmanager
def survived() -> Iterator[None]:
    """Record what a rule raises, print its traceback to the build's log, and carry on."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        if os.environ.get(STRICT):
            raise
        traceback.print_exception(error)
        subject, into = _collecting.get(("", []))
        into.append(Failure(subject, f"{type(error).__name__} at {_place(error)}: {sentence(error)}"))


def warnings(found: Sequence[Failure]) -> tuple[str, ...]:
    """Return one warning that names the first failure and counts the others, or none."""
    if not found:
        return ()
    others = len({each.subject for each in found}) - 1
    subjects = found[0].subject + (f" and {others} more" if others else "")
    return (
        f"a rule of the farm's compiler failed on {subjects}, so slower code was built instead; "
        f"this is a bug in the farm: {found[0].cause}",
    )


def _place(error: Exception) -> str:
    """Return the last line of the farm's compiler that the error passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    last = [frame for frame in frames if Path(frame.filename).is_relative_to(_COMPILER)][-1]
    return f"{Path(last.filename).relative_to(_COMPILER)}:{last.lineno}"
