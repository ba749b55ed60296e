"""Runs a model on inputs that its owner did not give, on which it may crash or never end."""

from __future__ import annotations

import os
import pickle
import signal
import tempfile
from collections.abc import Callable
from typing import TypeVar

from farm.core.errors import BuildFailed

_BASE_SECONDS, _TIMES_USUAL = 10, 8

T = TypeVar("T")


def in_child(compute: Callable[[], T], usual_seconds: float) -> T:
    """Return what `compute` gives in a forked process, or raise BuildFailed with the reason.

    `usual_seconds` is how long the same work took on the workload's own inputs.
    """
    limit = _BASE_SECONDS + _TIMES_USUAL * usual_seconds
    with tempfile.TemporaryFile() as file:
        if (pid := os.fork()) == 0:
            try:
                # It counts processor time, which load does not change, and ends even native code.
                signal.signal(signal.SIGPROF, signal.SIG_DFL)
                signal.setitimer(signal.ITIMER_PROF, limit)
                try:
                    outcome: T | BuildFailed = compute()
                except Exception as error:  # The runtimes' errors share no narrower base.
                    outcome = BuildFailed(" ".join(str(error).split())[:600])
                pickle.dump(outcome, file)
                file.flush()
                os._exit(0)
            finally:
                os._exit(1)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if code:
            raise BuildFailed(f"it did not end in {limit:.0f} s" if code == -signal.SIGPROF else "it crashed")
        file.seek(0)
        returned: T | BuildFailed = pickle.load(file)
    if isinstance(returned, BuildFailed):
        raise returned
    return returned
