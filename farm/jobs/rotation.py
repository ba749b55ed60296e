"""Artifacts that take one process each in rounds, so that whatever disturbs one disturbs the others."""

from __future__ import annotations

import itertools
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, field, replace

from farm.core.errors import JobError
from farm.core.lab.claim import Turn
from farm.jobs.session import Deployment, DeviceSession
from farm.jobs.workers import LeaseOutcome
from farm.measure.tasks import ProfilingTask, Task, TimingTask


@dataclass(eq=False)
class Side:
    title: str
    deployment: Deployment
    next_task: Callable[[], Task]
    cool_down_seconds: float = 0.0
    """The longest that it waits, in all, for a hot device."""
    outcomes: dict[int, LeaseOutcome] = field(default_factory=dict)
    """By turn, and all of one binary. Those of different sides with the same turn ran back to back."""
    rounds: int = 0
    """How many it has taken part in."""
    error: JobError | None = None
    done: bool = False

    @property
    def cooled_seconds(self) -> float:
        return sum(outcome.cooled_seconds for outcome in self.outcomes.values())


async def rotate(
    session: DeviceSession, sides: Sequence[Side], first_turn: int = 0
) -> AsyncGenerator[Side, None]:
    """Yield each side after each of its processes, until the caller has marked all as `done`.

    A side that fails is done, with its `error`. Only the loss of the device is raised.
    """
    turn = first_turn - 1
    for number in itertools.count():
        # Back and forth, so that neither of two sides is always the one that goes first.
        order = [side for side in sides if not side.done][:: -1 if number % 2 else 1]
        if not order:
            session.release()
            return
        last: LeaseOutcome | None = None
        for place, side in enumerate(order, 1):
            if side.done:
                continue
            more = any(not later.done for later in order[place:])
            beside = tuple(o.deployment.artifact.bundle.digest for o in order if o is not side and not o.done)
            asked = Turn(last is not None, more, beside, side.cool_down_seconds - side.cooled_seconds)
            if outcome := await _measure(session, side, last, asked):
                turn += not (last and outcome.back_to_back)
                side.outcomes[turn] = last = outcome
            side.rounds += 1
            yield side


async def _measure(
    session: DeviceSession, side: Side, last: LeaseOutcome | None, turn: Turn
) -> LeaseOutcome | None:
    session.activity = f"timing {side.title}, process {len(side.outcomes) + 1}"
    binary, task = side.deployment.artifact.digest, side.next_task()
    if last and isinstance(task, TimingTask | ProfilingTask):
        task = replace(task, core=last.measured.core)
    try:
        outcome = await session.measure(side.deployment, task, turn)
    except JobError as error:
        if session.lost:
            raise
        side.error, side.done = error, True
        return None
    finally:
        if side.deployment.artifact.digest != binary:  # It was built again, and came out differently.
            side.outcomes.clear()
    # A new binary starts afresh, since only a first process makes all the checks.
    return outcome if side.deployment.artifact.digest == binary else None
