"""`Workers` without Ray, TVM or a device."""

import asyncio
import contextlib
from collections import Counter
from pathlib import Path

from farm.core.errors import ArtifactLost
from farm.core.lab.device import Device
from farm.core.lab.platform import Facts, Platform
from farm.core.lab.telemetry import Telemetry
from farm.core.runs.artifact import Artifact, Kernel, Reference
from farm.core.runs.bundle import Bundle, BundleFile
from farm.core.runs.job import Job, Plan, RunOptions, Sampling
from farm.core.runs.result import Process
from farm.core.runs.variant import Variant
from farm.core.runs.workload import Matmul, Schedule, Workload
from farm.jobs.execution import Execution
from farm.jobs.workers import LeaseOutcome
from farm.measure.tasks import KernelTime, Measured

FACTS = Facts(Platform({"kind": "llvm"}, "aarch64"), "Cortex-A76", memory_bytes=2**30)
MM = Workload("mm", Matmul(m=8))
KERNEL = Kernel("matmul", "tiled")


def exactly(processes, **options):
    return RunOptions(sampling=Sampling(0.0, 1e9, processes, processes), **options)


def jobs(*schedules, device="pi", kept=None):
    return tuple(
        Job(n, device, MM, Variant(schedule, kept=kept))
        for n, schedule in enumerate(schedules or [Schedule.DEFAULT])
    )


def execute(workers, plan: Plan, run_id="abc"):
    results = []
    asyncio.run(Execution(workers, "me", run_id, plan, (), results.append).run())
    return sorted(results, key=lambda result: result.job)


class FakeWorkers:
    """`before[n]` is called before lease n. It may raise, or change what the farm holds."""

    def __init__(self):
        self.before = {}
        self.facts = FACTS
        self.refusals = []
        """What the next attempts to reach the device raise."""
        self.cache = {}
        self.builds = 0
        self.reproducible = True
        self.intruded = set()
        self.claims = []
        self.tasks = []
        self.timed = []
        self.in_use = Counter()
        self.reserved = False
        self.seconds = lambda artifact: 0.01

    def device(self, name):
        return Device(name)

    @contextlib.contextmanager
    def using(self, name):
        self.in_use[name] += 1
        try:
            yield
        finally:
            self.in_use[name] -= 1

    async def hindrance(self, name, user):
        return None

    async def reach(self, name, despite_drain=False):
        if self.refusals:
            raise self.refusals.pop(0)
        return self.facts

    async def build(self, request, seconds):
        key = f"{request.workload.name} {request.variant.name}"
        if key not in self.cache:
            self.builds += 1
            content = key if self.reproducible else f"{key} {self.builds}"
            bundle = Bundle((BundleFile("library.so", 1, content),))
            self.cache[key] = Artifact(
                key, Path(), bundle, "model", "main", (), reference=Reference("numpy", 1e-4),
                kernels=(KERNEL,), compiler_build="c1", build_id=str(self.builds),
            )  # fmt: skip
        return self.cache[key]

    async def measure(self, claim, task):
        number = len(self.claims)
        self.claims.append(claim)
        assert self.in_use[claim.device], "an edit of the inventory could remove the device now"
        self.before.get(number, lambda: None)()
        if claim.artifact.build_id and claim.artifact.key not in self.cache:
            raise ArtifactLost("it has left the cache")
        self.reserved = True
        self.tasks.append(task)
        self.timed.append(claim.artifact)
        seconds = self.seconds(claim.artifact)
        process = Process((seconds,), after=Telemetry(load_average=0.0))
        measured = Measured(seconds, process, 0.0, kernels=(KernelTime(KERNEL, seconds),))
        return LeaseOutcome(measured, 0, 0.0, 0.0, 0.25, claim.turn.follows and number not in self.intruded)

    def release(self, name, holder):
        self.reserved = False


def raising(error):
    def fail():
        raise error

    return fail
