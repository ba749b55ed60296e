"""Time per kernel. TVM's own profiler is gone.

Where it can, the agent times kernels inside the running model. Elsewhere each is timed alone, on data
of its shapes, which flatters those whose weights then stay in the cache.
"""

from __future__ import annotations

import math
import statistics
from collections import defaultdict

from farm.core.errors import Unsupported
from farm.core.runs.artifact import KERNELS, Kernel
from farm.measure import repeats
from farm.measure.kinds import Function, VmModel
from farm.measure.loaded import Loaded
from farm.measure.sample import Timing, batches
from farm.measure.session import Call
from farm.measure.tasks import KernelTime, Measured

ROUNDS = 5
"""The whole and its kernels are timed in turn, so that a noisy moment spoils one round, not one kernel."""
SLOW_SECONDS = 1.0
KERNEL_SECONDS = 0.01


def profile(timing: Timing) -> Measured:
    program = timing.program
    first = program.first_call()
    program.retire_outputs()
    error = program.verify()
    program.pin_threads()
    program.restore_each_call()
    estimate = timing.settle()
    kernels, plan = program.artifact.kernels, batches(estimate, on_gpu=program.on_gpu)
    if isinstance(program, Function) and len(kernels) == 1:
        seconds = statistics.median(program.time(*plan))
        program.verify_after_timing(seconds)
        repeats.check(program, first, seconds)
        return Measured(seconds, None, error, kernels=(KernelTime(kernels[0], seconds),))
    rounds, first_plan = (ROUNDS, (1, 3)) if estimate < SLOW_SECONDS else (1, (1, 1))
    wholes: list[float] = []
    parts: defaultdict[str, list[float]] = defaultdict(list)
    # A GPU's kernels only get queued inside the model, and a stock server has no stopwatch.
    if isinstance(program, VmModel) and program.session.agent_on_cpu:
        for _ in range(rounds):
            whole, totals = program.time_inside(math.prod(plan))
            wholes.append(whole)
            for kernel in kernels:
                parts[kernel.name].append(totals.get(kernel.name, 0.0) / kernel.calls)
    elif not all(kernel.args for kernel in kernels):
        raise Unsupported(
            "on this device each kernel is timed alone, which needs all of its sizes to be fixed"
        )
    else:
        hidden = isinstance(program, VmModel) and kernels
        module = program.session.keep(program.session.load_module(KERNELS)) if hidden else program.library
        for _ in range(rounds):
            wholes.append(statistics.median(program.time(*plan)))
            for kernel in kernels:
                known = parts[kernel.name]
                own = batches(min(known), KERNEL_SECONDS, on_gpu=program.on_gpu) if known else first_plan
                known.append(_alone(program, module, kernel, *own))
    program.verify_after_timing(estimate)
    repeats.check(program, first, min(wholes))
    times = tuple(KernelTime(kernel, statistics.median(parts[kernel.name])) for kernel in kernels)
    return Measured(statistics.median(wholes), None, error, kernels=times)


def _alone(program: Loaded, module: object, kernel: Kernel, calls: int, samples: int) -> float:
    call = Call(module, kernel.name, [*map(program.arguments.plausible, kernel.args)])
    return statistics.median(program.session.time(call, calls, samples))
