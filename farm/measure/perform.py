"""Carries out one task on one lease."""

from __future__ import annotations

import gc

from farm.core.artifact import LIBRARY, Artifact
from farm.core.errors import WrongResult
from farm.measure import session
from farm.measure.profile import profile
from farm.measure.sample import Poll, sample
from farm.measure.tasks import Measured, Place, SessionFailed, Task, TimingTask


def perform(place: Place, artifact: Artifact, task: Task, poll: Poll) -> Measured:
    failure: Exception
    try:
        return _perform(place, artifact, task, poll)
    except WrongResult as error:
        failure = WrongResult(str(error))
    except Exception as error:
        failure = SessionFailed(_cause(error))
    # A process has 32 RPC sessions, and a traceback's frames would keep this one's slot.
    gc.collect()
    raise failure


def _perform(place: Place, artifact: Artifact, task: Task, poll: Poll) -> Measured:
    library = task.library if isinstance(task, TimingTask) else LIBRARY
    with session.loaded(place, artifact, library) as program:
        return sample(program, task, poll) if isinstance(task, TimingTask) else profile(program)


def _cause(error: Exception) -> str:
    """Without the backtrace that TVM puts in front of a remote error."""
    text = str(error).rpartition("Error caught from RPC call:")[2]
    lines = [
        line for line in text.splitlines() if not line.startswith(("  File ", "Traceback ", "Stack trace"))
    ]
    return " ".join(" ".join(lines).split())[:2000] or type(error).__name__
