"""Calls a model on samples that come with the task, in a lease of their own. Nothing is timed."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from farm.measure.tasks import DataTask, Measured

if TYPE_CHECKING:
    from farm.measure.loaded import Loaded

_LONGEST_SECONDS = 20.0
"""A lease ends after this long, so that progress shows and others get their turn at the device."""


def called(program: Loaded, task: DataTask) -> Measured:
    outputs, seconds, start = [], 0.0, time.monotonic()
    for sample in task.samples:
        program.reset_state()
        program.give(sample)
        seconds = program.call()
        outputs.append([tensor.numpy() for tensor in program.outputs()])
        if time.monotonic() - start > _LONGEST_SECONDS or not program.session.has_time(1 + 3 * seconds):
            break
    return Measured(seconds, None, None, program.session.bytes_uploaded, outputs=outputs)
