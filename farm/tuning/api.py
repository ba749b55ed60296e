"""`farm.tune`: a search for each workload and target, one after the other."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import replace
from importlib import util
from typing import TYPE_CHECKING

from farm.api.fleet import Fleet, Names, Workloads, load_suite
from farm.api.following import check_input
from farm.compiler import records
from farm.core.device import Device
from farm.core.errors import FarmError, InputError, JobError
from farm.core.job import RunOptions
from farm.core.platform import Facts
from farm.jobs.workers import Workers
from farm.tuning.outcome import Tuning, TuningFailed, TuningInterrupted, TuningProgress
from farm.tuning.pool import Pool

if TYPE_CHECKING:
    from farm.tuning.session import TuningSession

PROGRESS_SECONDS = 0.2
STOP_SECONDS = 5.0


def tune(
    fleet: Fleet,
    workload: Workloads,
    devices: Names = (),
    *,
    trials: int = 256,
    budget: float | None = None,
    batches: tuple[int, int] | None = None,
    options: RunOptions | None = None,
    on_progress: Callable[[TuningProgress], None] | None = None,
) -> list[Tuning]:
    """Run `trials` more trials of each workload for each target, then confirm the best records.

    No round of trials starts after `budget` seconds. `batches` fixes a trial's calls a sample and samples.
    Raises `TuningFailed` after the last search if any had an error, and `TuningInterrupted` on Ctrl-C.
    """
    require_extra()
    if trials < 0 or (budget is not None and not budget > 0) or (batches and min(batches) < 1):
        raise InputError("trials cannot be negative, and budget and batches must be positive")
    from farm.tuning.session import Effort, TuningSession

    suite = load_suite(workload)
    workers, loop, chosen = fleet.workers(devices)
    loop.wait(check_input(workers, suite.workloads, chosen))
    targets, absent = loop.wait(_by_target(workers, chosen))
    left_out = tuple(f"{name} was left out: {why}" for name, why in absent.items())
    if not targets:
        raise TuningFailed(
            [Tuning(w.name, (name,), error=why) for w in suite.workloads for name, why in absent.items()]
        )
    tunings: list[Tuning] = []
    for each in suite.workloads:
        for group in targets:
            emulated = any(device.emulator for device in chosen if device.name in group)
            warnings = left_out + (("these times are an emulator's, not a device's",) if emulated else ())
            pool = Pool(workers, loop, group, options or RunOptions())
            session = TuningSession(pool, each, Effort(trials, budget, batches))
            try:
                found = session.outcome(_follow(session, pool, on_progress))
            except KeyboardInterrupt:
                raise TuningInterrupted([*tunings, session.outcome()]) from None
            tunings.append(replace(found, warnings=warnings + found.warnings))
    if any(tuning.error for tuning in tunings):
        raise TuningFailed(tunings)
    return tunings


def require_extra() -> None:
    if missing := [name for name in ("xgboost", "cloudpickle") if util.find_spec(name) is None]:
        raise InputError(f"tuning needs {' and '.join(missing)}; run `pip install '.[tune]'`")


async def _by_target(
    workers: Workers, devices: Sequence[Device]
) -> tuple[list[dict[str, Facts]], dict[str, str]]:
    """The devices of each target, and why any other is left out."""
    targets: dict[str, dict[str, Facts]] = {}
    absent = {}
    answers = await asyncio.gather(
        *(workers.ready(device.name) for device in devices), return_exceptions=True
    )
    real_first = sorted(zip(devices, answers, strict=True), key=lambda pair: bool(pair[0].emulator))
    real = {device.name for device in devices if not device.emulator}
    for device, answer in real_first:
        if isinstance(answer, JobError):
            absent[device.name] = str(answer)
        elif isinstance(answer, BaseException):
            raise answer
        else:
            group = targets.setdefault(records.target_name(answer.platform), {})
            if device.emulator and real & group.keys():
                absent[device.name] = "it is emulated, and a real device has the same target"
            else:
                group[device.name] = answer
    return list(targets.values()), absent


def _follow(
    session: TuningSession, pool: Pool, on_progress: Callable[[TuningProgress], None] | None
) -> str | None:
    """The session's error. It gets a thread, so that Ctrl-C lands neither in TVM nor in a write."""
    ended: futures.Future[None] = futures.Future()

    def run() -> None:
        try:
            session.run()
            ended.set_result(None)
        except BaseException as error:
            ended.set_exception(error)

    threading.Thread(target=run, name="farm-tune", daemon=True).start()
    try:
        while not ended.done():
            futures.wait([ended], PROGRESS_SECONDS)
            if on_progress:
                on_progress(session.progress())
    finally:
        pool.stop()
        futures.wait([ended], STOP_SECONDS)
    try:
        ended.result()
    except JobError as error:
        return f"{error.status}: {error}"
    except (FarmError, OSError) as error:
        return str(error)
    return None
