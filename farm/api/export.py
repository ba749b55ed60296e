"""Exporting a build or a stored run's artifact, which needs no running farm."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from farm.api.own_compiler import in_compiler, resolve_target
from farm.api.requests import build_request
from farm.config import run_keys
from farm.core.artifact import LIBRARY, Reuse
from farm.core.device import Backend, Device, Target
from farm.core.errors import BuildFailed, InputError, Unsupported, suggestion
from farm.core.job import RunOptions
from farm.core.result import Result, Run
from farm.core.variant import Variant
from farm.core.workload import MODEL_SUFFIXES, Compute, Engine, Schedule, Workload
from farm.devices import gpu
from farm.engines import cache, kept
from farm.engines.work import building
from farm.exporting import contents, destination
from farm.results import Store, wording

_CARRIED_VARIABLES = ("FARM_GPU_", "TVM_", "CUDA_", "RUSTICL_")
"""Of a device's `env`. The rest may hold secrets, which an export would pass on."""


@dataclass(frozen=True)
class Export:
    folder: Path
    title: str
    artifact: str
    """As `Result.artifact`."""
    size_bytes: int
    warnings: tuple[str, ...]


def export(
    workload: Workload | str | Path,
    where: Device | Target | str,
    folder: Path | str,
    schedule: Schedule | str = Schedule.DEFAULT,
    *,
    engine: str = Engine.TVM,
    settings: Mapping[str, str] | None = None,
    compute: str = Compute.FLOAT32,
) -> Export:
    """Write what a run would time on a device, or on a bare target, with all that it needs to run there."""
    destination.check(Path(folder))
    request, facts = build_request(workload, where, schedule, compute)
    ((known, checked),) = run_keys.given_keys(engines={engine: settings}).engines.items()
    if known is not Engine.TVM:
        request = replace(
            request,
            variant=Variant(engine=known, compute=request.variant.compute),
            settings=checked,
            records=None,
        )
    artifact = in_compiler(building(replace(request, reuse=Reuse.HASHED), RunOptions.build_timeout_seconds))
    if artifact.reference_failure:
        raise BuildFailed(f"it could not be verified: {artifact.reference_failure}")
    if isinstance(where, Device):
        own = {name: value for name, value in where.env.items() if name.startswith(_CARRIED_VARIABLES)}
        place, variables = where.name, gpu.environment(where) | own
    else:
        place = str(facts.platform.target.get("arch") or facts.model or facts.platform.backend)
        variables = gpu.environment(Device(place, backend=facts.platform.backend, allow_cpu_opencl=True))
    chosen = request.workload
    title = _title(chosen.name, request.variant.name, place, chosen.parameters)
    artifact = artifact.within(chosen.tolerance)
    own_engine = facts.platform.backend is not Backend.CPU or bool(
        isinstance(where, Device) and where.own_runtime(known)
    )
    subject = contents.Subject(
        title, artifact, facts.platform, facts.threads, facts.cores, variables, own_engine
    )
    return _write(subject, folder)


def export_stored(
    run: str, workload: str, folder: Path | str, device: str | None = None, schedule: str | None = None
) -> Export:
    """Write the very files that a run timed. Nothing is compiled."""
    destination.check(Path(folder))
    with Store() as store:
        found = store.run(run)
        result = _result(found, workload, device, schedule)
        job = store.plan(found.id).jobs[result.job]
    with tempfile.TemporaryDirectory(prefix="farm-kept-") as scratch:
        try:
            stored = kept.linked(kept.find(job.variant.kept or found.id, job), job, Path(scratch))
            artifact, platform = stored.artifact, stored.platform
        except Unsupported as not_kept:
            cached = cache.find(result.artifact) if result.artifact else None
            if cached is None:
                raise InputError(f"the cache no longer has what was timed, and {not_kept}") from None
            artifact, platform = cached.within(job.workload.tolerance), resolve_target(result.target, None)
        entry = Device(result.device, backend=result.backend, allow_cpu_opencl=result.cpu_opencl)
        title = _title(result.workload, result.schedule, result.device, result.parameters)
        own_engine = result.backend is not Backend.CPU or result.engine_version != artifact.engine_version
        subject = contents.Subject(
            title, artifact, platform, result.threads, result.cores, gpu.environment(entry), own_engine
        )
        return _write(
            subject, folder, *([f"its job was {result.status}: {result.error}"] if result.error else [])
        )


def _result(run: Run, workload: str, device: str | None, schedule: str | None) -> Result:
    results = [result for result in run.results if schedule or not result.is_kept]
    if workload not in {result.workload for result in results}:
        workload = Path(workload).stem if workload.endswith(MODEL_SUFFIXES) else workload
    for key, wanted in {"workload": workload, "device": device, "schedule": schedule}.items():
        names = list(dict.fromkeys(str(getattr(result, key)) for result in results))
        if wanted is None and len(names) > 1:
            raise InputError(f"run {run.id} has it for {', '.join(names)}; choose one with --{key}")
        if wanted is not None and wanted not in names:
            raise InputError(
                f'run {run.id} has no result for the {key} "{wanted}"; {suggestion(wanted, names)}'
            )
        results = [result for result in results if wanted in (None, getattr(result, key))]
    if not results[0].artifact and results[0].error:
        raise InputError(f"run {run.id} built nothing for {workload}: {results[0].error}")
    return results[0]


def _title(workload: str, schedule: str, place: str, parameters: Mapping[str, str]) -> str:
    return wording.with_parameters(f"{workload} ({schedule}) for {place}", parameters)


def _write(subject: contents.Subject, folder: Path | str, *warnings: str) -> Export:
    folder = Path(folder).absolute()
    with destination.replacing(folder) as draft:
        warnings += subject.artifact.warnings + contents.write(subject, draft)
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    return Export(folder, subject.title, subject.artifact.digest, size, warnings)


def build(
    workload: Workload | str | Path | Any,
    where: Device | Target | str,
    file: Path | str,
    schedule: Schedule | str = Schedule.DEFAULT,
) -> Path:
    """Compile one kernel into a library that a lease of that device can upload and load."""
    request, _ = build_request(workload, where, schedule, Compute.FLOAT32)
    artifact = in_compiler(building(replace(request, reuse=Reuse.HASHED), RunOptions.build_timeout_seconds))
    if artifact.weights:
        raise InputError(f"{request.workload.name} has weights, which a library does not hold; use `export`")
    return Path(shutil.copyfile(artifact.folder / LIBRARY, file))
