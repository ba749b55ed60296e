"""Errors, typed by who must act. Each message says what happened, where, and what to do."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from enum import StrEnum
from typing import Literal


class Status(StrEnum):
    """How a job ended."""

    OK = "ok"
    MISSED_LIMIT = "missed_limit"
    """It is right, and was timed, but is not as accurate, fast or small as it was required to be."""
    WRONG_RESULT = "wrong_result"
    CRASHED = "crashed"
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out_of_memory"
    UNREACHABLE = "unreachable"
    BUILD_FAILED = "build_failed"
    UNSUPPORTED = "unsupported"
    CANCELLED = "cancelled"

    @property
    def is_timed(self) -> bool:
        return self in (Status.OK, Status.MISSED_LIMIT)


class FarmError(Exception):
    """Something the user can understand and act on: shown without a traceback, exit status 1."""


class InputError(FarmError):
    """The user's files or arguments are wrong: one problem a line, exit status 2."""


class BadFile(InputError):
    """A model's file cannot be used. Beside a workload that is sound, it costs only its own jobs."""


class BadSamples(InputError):
    """A workload's samples or labels do not fit its model. It is found before anything is compiled."""


class JobError(FarmError):
    """Ends one job with `status`; every other job carries on."""

    status = Status.CRASHED


class BuildFailed(JobError):
    status = Status.BUILD_FAILED


class Unsupported(JobError):
    """This device cannot run this workload, however often it is tried."""

    status = Status.UNSUPPORTED


class WrongResult(JobError):
    status = Status.WRONG_RESULT


class WrongElsewhere(WrongResult):
    """A model went wrong on inputs other than its own."""


class Crashed(JobError):
    status = Status.CRASHED


class TimedOut(JobError):
    status = Status.TIMEOUT


class OutOfMemory(JobError):
    status = Status.OUT_OF_MEMORY


class ArtifactLost(BuildFailed):
    """Its files have left the cache, or are no longer the ones that were built."""


FailedStep = Literal[
    "inventory", "drained", "farm", "site",
    "name", "connect", "host key", "login", "link",
    "probe", "disk", "runtime", "gpu", "busy", "waited",
]  # fmt: skip


class Unreachable(JobError):
    """The device's own fault, not the workload's."""

    status = Status.UNREACHABLE

    def __init__(
        self, step: FailedStep, detail: str, timed_out: bool = False, may_be_up: bool = False
    ) -> None:
        """`may_be_up`: the device answered, or the fault lies on the way to it."""
        super().__init__(step, detail, timed_out, may_be_up)
        self.may_be_up = may_be_up
        self.step = step
        self.detail = detail
        self.timed_out = timed_out

    def __str__(self) -> str:
        return f"{self.step}: {self.detail}"


class FarmStopped(FarmError):
    """The farm that did the work is gone for good."""


class WorkerLost(Exception):
    """A process of the farm died, or its node is gone. It is restarted, so the call can be made again."""


def suggestion(typed: str, known: Iterable[str], most: int = 12) -> str:
    """The end of an "unknown X" message: the nearest known word, or else the choices."""
    choices = list(known)
    by_lower_case = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(typed.lower(), by_lower_case, n=1)
    if near:
        return f'did you mean "{by_lower_case[near[0]]}"?'
    if not choices:
        return "there are none"
    more = f" and {len(choices) - most} more" if len(choices) > most else ""
    return f"choose from {', '.join(choices[:most])}{more}"
