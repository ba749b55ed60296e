"""What a run's compiler, its devices and the user's own code printed, in files beside the store."""

from __future__ import annotations

import contextlib
import hashlib
from dataclasses import dataclass
from pathlib import Path

from farm.core.runs.job import Job
from farm.core.system import folders

MOST_BYTES = 1024 * 1024
"""Of one file. Its start and its end are kept."""
_GAP = b"\n[the middle is left out]\n"


@dataclass(frozen=True)
class JobLog:
    job: int
    device: str
    workload: str
    variant: str
    python: str
    """From calling the workload's own functions."""
    compiler: str
    on_device: str


def of_python(run_id: str, workload: str) -> Path:
    return folders.logs() / run_id / f"{hashlib.sha256(workload.encode()).hexdigest()[:16]}.python"


def of_compiler(run_id: str, job: int) -> Path:
    return folders.logs() / run_id / f"{job}.compiler"


def of_device(run_id: str, job: int) -> Path:
    return folders.logs() / run_id / f"{job}.device"


def share_compiler(run_id: str, job: int, builder: int) -> None:
    """For a job whose build another has asked for."""
    with contextlib.suppress(OSError):
        of_compiler(run_id, job).parent.mkdir(parents=True, exist_ok=True)
        of_compiler(run_id, job).symlink_to(of_compiler(run_id, builder).name)


def append(file: Path | None, output: bytes) -> None:
    """A log that cannot be written costs no job its result."""
    if file and output:
        with contextlib.suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            whole = _content(file) + output
            half = (MOST_BYTES - len(_GAP)) // 2
            file.write_bytes(whole if len(whole) <= MOST_BYTES else whole[:half] + _GAP + whole[-half:])


def read(run_id: str, job: Job) -> JobLog:
    files = (
        of_python(run_id, job.workload.name),
        of_compiler(run_id, job.number),
        of_device(run_id, job.number),
    )
    texts = (_content(file).decode(errors="replace") for file in files)
    return JobLog(job.number, job.device, job.workload.name, job.variant.name, *texts)


def _content(file: Path) -> bytes:
    return file.read_bytes() if file.exists() else b""
