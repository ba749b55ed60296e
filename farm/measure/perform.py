"""Carries out one task on one lease."""

from __future__ import annotations

import gc
from dataclasses import replace

from farm.core.artifact import Artifact
from farm.core.errors import Unsupported, WrongResult
from farm.measure import as_used, session
from farm.measure.profile import profile
from farm.measure.sample import Poll, sample
from farm.measure.tasks import Measured, Place, SessionFailed, Task, TimingTask


def perform(place: Place, artifact: Artifact, task: Task, poll: Poll) -> Measured:
    failure: Exception
    try:
        return _perform(place, artifact, task, poll)
    except (WrongResult, Unsupported) as error:
        failure = type(error)(str(error))
    except Exception as error:
        failure = SessionFailed(_cause(error))
    # A process has 32 RPC sessions, and a traceback's frames would keep this one's slot.
    gc.collect()
    raise failure


def _perform(place: Place, artifact: Artifact, task: Task, poll: Poll) -> Measured:
    if not isinstance(task, TimingTask):
        with session.loaded(place, artifact) as program:
            return profile(program)
    with session.loaded(place, artifact, task.library, task.threads) as program:
        measured = (as_used.sample if as_used.applies(task.usage, program) else sample)(program, task, poll)
        process = measured.process and program.meter.added_to(measured.process)
        return replace(measured, process=process, engine_version=program.engine_version)


def _cause(error: Exception) -> str:
    """Without the backtrace that TVM puts in front of a remote error."""
    text = str(error).rpartition("Error caught from RPC call:")[2]
    lines = [
        line for line in text.splitlines() if not line.startswith(("  File ", "Traceback ", "Stack trace"))
    ]
    return " ".join(" ".join(lines).split())[:2000] or type(error).__name__
