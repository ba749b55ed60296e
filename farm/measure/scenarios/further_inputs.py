"""Verifies a model on its artifact's further inputs. A job's first process does so after its timing."""

from collections.abc import Sequence

import numpy as np

from farm.core.errors import WrongElsewhere, WrongResult
from farm.core.runs.artifact import Check
from farm.measure.accuracy import Array
from farm.measure.sample import Timing
from farm.measure.verify import saved_arrays, verify

_ROOM_FOR_A_CALL = 4
"""Another input may take this many times as long as the one that was timed."""


def largest_error(timing: Timing, call_seconds: float) -> float | None:
    """Raise `WrongResult` if any fails. The other sizes that a run times are left to their own jobs."""
    program, artifact, errors = timing.program, timing.program.artifact, []
    for number, check in enumerate(artifact.checks):
        is_elsewhere = artifact.point and check.point not in (None, artifact.point)
        is_done = number == artifact.timed_check and not check.random
        if is_elsewhere or is_done or not program.session.has_time_for_calls(_ROOM_FOR_A_CALL * call_seconds):
            continue
        program.reset_state()
        program.give(saved_arrays(artifact, f"check{number}_in"))
        program.call()
        try:
            program.arguments.check()
            outputs = [tensor.numpy() for tensor in program.outputs()]
            errors.append(_verified(outputs, saved_arrays(artifact, f"check{number}_out"), check))
        except WrongResult as error:
            raise WrongElsewhere(f"{check.title}, {error}") from None
    return max((error for error in errors if error is not None), default=None)


def _verified(outputs: Sequence[Array], expected: Sequence[Array], check: Check) -> float | None:
    """Of a random output, only its rank and that it is finite can be known."""
    if check.reference is None:
        return None
    judged = list(outputs)
    for number in check.random if len(outputs) == len(expected) else ():
        got, want = outputs[number], expected[number]
        if got.ndim != want.ndim:
            raise WrongResult(
                f"output {number} has the shape {got.shape}, but one such as {want.shape} is right"
            )
        if np.isfinite(want).all() and not np.isfinite(got).all():
            raise WrongResult(f"output {number} holds a NaN or an infinity")
        judged[number] = want
    error = verify(judged, expected, check.reference)
    return error if len(check.random) < len(expected) else None
