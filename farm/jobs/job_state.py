"""One job's processes as they come in, and the result that they add up to."""

from __future__ import annotations

import time
from dataclasses import dataclass, field, replace

from farm.core.artifact import Artifact
from farm.core.device import Device
from farm.core.errors import Status
from farm.core.job import Job, RunOptions
from farm.core.platform import Facts
from farm.core.result import Process, Result, Stopped
from farm.jobs.workers import LeaseOutcome
from farm.measure.tasks import TimingTask
from farm.results import timing_warnings

MAX_RETAKES = 3
"""A device that is always throttled must still give a result, with its warning."""
COLD_CACHE_BYTES = 128 * 1024 * 1024


@dataclass
class JobState:
    job: Job
    options: RunOptions
    group: int = 0
    device: Device | None = None
    facts: Facts | None = None
    artifact: Artifact | None = None
    digest: str = ""
    losses: int = 0
    """How often the device was lost under it."""
    processes: list[Process] = field(default_factory=list)
    _call_seconds: float | None = None
    _max_abs_error: float | None = None
    _bytes_sent: int = 0
    _cooled_seconds: float = 0.0
    _retaken: int = 0

    def next_task(self) -> TimingTask:
        memory = self.facts.memory_bytes if self.facts else None
        flush = min(COLD_CACHE_BYTES, memory // 16) if memory else COLD_CACHE_BYTES
        return TimingTask(self._call_seconds, flush if self.options.sampling.cold_cache else 0)

    def next_options(self) -> RunOptions:
        return replace(self.options, cool_down_seconds=self.options.cool_down_seconds - self._cooled_seconds)

    def add(self, turn: LeaseOutcome, number: int) -> None:
        measured = turn.measured
        self._bytes_sent += turn.bytes_sent
        self._cooled_seconds += turn.cooled_seconds
        if not self.processes:
            self._call_seconds = measured.call_seconds
        if measured.max_abs_error is not None:
            self._max_abs_error = max(self._max_abs_error or 0.0, measured.max_abs_error)
        if (process := measured.process) is None:
            return
        if self._retaken < MAX_RETAKES and any(t and t.throttled for t in (process.before, process.after)):
            self._retaken += 1
            return
        self.processes.append(
            replace(process, started_at=turn.started_at, device_seconds=turn.seconds, turn=number)
        )

    def finished(self, stopped: Stopped) -> Result:
        result = replace(
            self._described(Status.OK),
            processes=tuple(self.processes),
            stopped=stopped,
            verified=self._max_abs_error is not None,
            max_abs_error=self._max_abs_error,
        )
        return replace(result, warnings=result.warnings + timing_warnings(result))

    def failed(self, status: Status, error: str) -> Result:
        return replace(self._described(status), error=error)

    def _described(self, status: Status) -> Result:
        job, device, facts, artifact = self.job, self.device, self.facts, self.artifact
        result = Result(
            job.number,
            job.device,
            job.workload.name,
            job.schedule,
            status,
            group=self.group,
            cold_cache=self.options.sampling.cold_cache,
            retaken=self._retaken,
            cooled_seconds=self._cooled_seconds,
            workload_digest=self.digest,
            bytes_sent=self._bytes_sent,
            finished_at=time.time(),
        )
        if device:
            result = replace(result, backend=device.backend, emulated=bool(device.emulator))
        if facts:
            result = replace(
                result,
                backend=facts.platform.backend,
                target=facts.platform.target,
                model=facts.model,
                threads=facts.threads,
                cores=facts.cores,
                niceness=facts.niceness,
                cpu_opencl=bool(facts.platform.gpu and facts.platform.gpu.is_cpu),
                warnings=facts.warnings,
            )
        if artifact:
            result = replace(
                result,
                reference=artifact.reference.source if artifact.reference else None,
                flops=artifact.flops,
                rules=tuple(sorted({kernel.rule for kernel in artifact.kernels})),
                tvm_build=artifact.tvm_build,
                build_cached=artifact.cached,
                build_seconds=artifact.build_seconds,
                warnings=result.warnings + artifact.warnings,
            )
        return result
