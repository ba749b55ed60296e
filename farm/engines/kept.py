"""The artifacts of labelled runs, kept in FARM_HOME so that a later run can time them again.

`files/` holds each file once, under its SHA-256, and `runs/RUN/JOB.json` describes one job's artifact.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import shutil
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter

from farm.core.errors import FarmError, Unsupported
from farm.core.lab.platform import Facts, Platform
from farm.core.runs.artifact import EXPECTED, LAYERS, Artifact, Kernel
from farm.core.runs.bundle import file_sha256, is_whole, store_copy
from farm.core.runs.job import Job, Plan
from farm.core.runs.workload import Snapshot
from farm.core.system import folders, locks
from farm.core.system.drafts import write_whole
from farm.core.system.eviction import evict, size_of

FORMAT = 1
LIMIT_VARIABLE = "FARM_KEPT_LIMIT_GB"
DEFAULT_LIMIT_GB = 5.0
MOST_RUNS = 100
IDLE_SECONDS = 30 * 86400
"""The limit may remove a baseline that nothing has been timed against for this long. Otherwise a new label
for each commit would fill the disk."""


class NotKept(FarmError):
    pass


@dataclass(frozen=True)
class Provenance:
    """What an artifact was made from, as its result records it."""

    parameters: Mapping[str, str]
    workload_digest: str
    evaluation_digest: str | None
    commit: str | None

    @classmethod
    def of(cls, job: Job, plan: Plan) -> Provenance:
        taken = job.workload.snapshot or Snapshot(Path())
        return cls(job.workload.parameters, taken.digest, taken.evaluation_digest or None, plan.commit)


@dataclass(frozen=True)
class Kept:
    format: int
    label: str
    job: tuple[str, str, str]
    """Its device, workload and variant."""
    files: Mapping[str, str]
    """The SHA-256 of each, by name."""
    platform: Platform
    model: str
    """Of the processor that ran it."""
    provenance: Provenance
    artifact: Artifact


@dataclass(frozen=True)
class Needs:
    """Which runs' artifacts are still wanted. Each field holds run ids."""

    in_use: Collection[str]
    baselines: Collection[str]
    """The runs that are the newest of their label in which some job was good."""
    proposals: Collection[str]
    """The baselines that were themselves timed against another label, as a pull request's run is."""


_MANIFESTS = TypeAdapter(Kept)


def limit_bytes() -> float:
    return folders.limit_bytes(LIMIT_VARIABLE, DEFAULT_LIMIT_GB)


def has_artifacts(run_id: str) -> bool:
    return any(_run_folder(run_id).glob("*.json"))


def keep(run_id: str, plan: Plan, job: Job, artifact: Artifact, facts: Facts, so_far: dict[str, int]) -> None:
    """`so_far` holds the sizes of the files that the run has kept, by their hashes, and gains these."""
    files = {file.name: file.sha256 for file in artifact.bundle.files}
    rules = tuple(Kernel("", rule) for rule in sorted({kernel.rule for kernel in artifact.kernels}))
    names = (job.device, job.workload.name, job.variant.name)
    described = replace(artifact, folder=Path(), kernels=rules, build_seconds={}, cached=True)
    try:
        if artifact.reference or artifact.checks:
            files[EXPECTED] = file_sha256(artifact.folder / EXPECTED)
        if (artifact.folder / LAYERS).exists():
            files[LAYERS] = file_sha256(artifact.folder / LAYERS)
        sizes = {sha256: (artifact.folder / name).stat().st_size for name, sha256 in files.items()}
        folders.kept().mkdir(parents=True, exist_ok=True)
        with locks.locked(folders.kept(), shared=True):
            if sum((so_far | sizes).values()) > plan.kept_limit_bytes:
                raise NotKept(f"this run's artifacts alone pass {LIMIT_VARIABLE}")
            for name, sha256 in files.items():
                if (
                    not is_whole(_file(sha256))
                    and store_copy(_file(sha256).parent, artifact.folder / name) != sha256
                ):
                    raise NotKept(f"{artifact.folder / name} has changed since it was built")
            provenance = Provenance.of(job, plan)
            kept = Kept(
                FORMAT, plan.label or "", names, files, facts.platform, facts.model, provenance, described
            )
            write_whole(_run_folder(run_id) / f"{job.number}.json", _MANIFESTS.dump_json(kept))
            so_far |= sizes
    except OSError as error:
        raise NotKept(str(error)) from None


def load(job: Job, facts: Facts, scratch: Path) -> Kept:
    """With its files linked into `scratch`. It is never built again: one that cannot run is an error."""
    run_id = job.variant.kept or ""
    kept, subject = find(run_id, job), f"the artifact that run {run_id} kept"
    then, now = kept.platform, facts.platform
    # The same processor runs it even if today's compiler would choose another target for it.
    if (then.arch, then.backend) != (now.arch, now.backend) or (
        kept.model != facts.model and _canonical(then) != _canonical(now)
    ):
        raise Unsupported(
            f"{subject} is for {kept.model} ({then.arch}, {then.backend}), but the device is now "
            f"{facts.model} ({now.arch}, {now.backend}); label a new run on it"
        )
    with contextlib.suppress(OSError):
        os.utime(_run_folder(run_id))  # Marks it as used, for `prune`.
    return linked(kept, job, scratch)


def linked(kept: Kept, job: Job, scratch: Path) -> Kept:
    folder = scratch / str(job.number)
    folder.mkdir()
    for name, sha256 in kept.files.items():
        if not is_whole(_file(sha256)):
            raise Unsupported(
                f"the kept artifact is damaged: {_file(sha256)} is missing or has changed; label a new run"
            )
        (folder / name).symlink_to(_file(sha256))
    return replace(kept, artifact=replace(kept.artifact, folder=folder).within(job.workload.tolerance))


def prune(limit: float, find_needs: Callable[[], Needs]) -> None:
    """Remove runs that are no baseline first, and then the least recently used of those that may go."""
    with locks.locked(folders.kept()):
        needs = find_needs()  # Under the lock, so that no run keeps anything in between.

        def is_spared(run: Path) -> bool:
            gates = run.name in needs.baselines and run.name not in needs.proposals
            return run.name in needs.in_use or (gates and run.stat().st_mtime > time.time() - IDLE_SECONDS)

        def remove_run(run: Path) -> bool:
            if going := not is_spared(run):
                shutil.rmtree(run)
            return going

        evict(
            _runs(),
            limit,
            remove_run,
            files_of=_sizes,
            worth=lambda run: run.name in needs.baselines,
            most=MOST_RUNS,
            recent_seconds=0,
        )
        for file in _needed_only_by(()):
            file.unlink()


def remove(run_ids: Collection[str], dry_run: bool) -> int:
    """Return how many bytes that frees. A file stays for as long as any run keeps it."""
    if not folders.kept().exists():
        return 0
    with locks.locked(folders.kept()):
        freed = size_of(files := _needed_only_by(run_ids))
        if not dry_run:
            for run in (run for run in _runs() if run.name in run_ids):
                shutil.rmtree(run)
            for file in files:
                file.unlink()
        return freed


def _runs() -> list[Path]:
    return list((folders.kept() / "runs").glob("*"))


def _needed_only_by(run_ids: Collection[str]) -> list[Path]:
    """Return the files that no other run keeps."""
    staying = {name for run in _runs() if run.name not in run_ids for name in _sizes(run)}
    return [file for file in (folders.kept() / "files").glob("*") if file.name not in staying]


def _sizes(folder: Path) -> dict[str, int]:
    """Every format has `files`, so that no release removes the files of another."""
    found: dict[str, int] = {}
    for manifest in folder.glob("*.json"):
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
            files = filter(Path.exists, map(_file, json.loads(manifest.read_bytes())["files"].values()))
            found |= {file.name: file.stat().st_size for file in files}
    return found


def find(run_id: str, job: Job) -> Kept:
    folder = _run_folder(run_id)
    manifests, problem = _by_job(frozenset(folder.glob("*.json")))
    if file := manifests.get((job.device, job.workload.name, replace(job.variant, kept=None).name)):
        try:
            return _MANIFESTS.validate_json(file.read_bytes())
        except (OSError, ValueError):
            problem = f"has a kept artifact that cannot be read, {file}"
    raise Unsupported(f"run {run_id} {problem}; label a new run")


@functools.lru_cache(maxsize=16)
def _by_job(manifests: frozenset[Path]) -> tuple[dict[tuple[str, ...], Path], str]:
    """Read a run's manifests once for all its jobs. The text says why a job may not be among them."""
    found, problem = {}, "has no kept artifact of it"
    for manifest in manifests:
        try:
            described = json.loads(manifest.read_bytes())
            if described["format"] == FORMAT:
                found[tuple(described["job"])] = manifest
            else:
                problem = f"kept it in format {described['format']}, and this farm reads format {FORMAT}"
        except (OSError, ValueError, LookupError, TypeError):
            problem = f"has a kept artifact that cannot be read, {manifest}"
    return found, problem


def _canonical(platform: Platform) -> str:
    return json.dumps(platform.target, sort_keys=True, default=dict)


def _run_folder(run_id: str) -> Path:
    return folders.kept() / "runs" / run_id


def _file(sha256: str) -> Path:
    return folders.kept() / "files" / sha256
