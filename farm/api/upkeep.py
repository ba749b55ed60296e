"""What takes space on the controller and the devices, and removing what is old."""

from __future__ import annotations

import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from farm.api.leases import CommandResult
from farm.core.lab.device import Device
from farm.core.system import folders
from farm.core.system.eviction import size_of
from farm.devices.files import pruning_script
from farm.engines import kept
from farm.jobs.baselines import runs_in_use
from farm.results import Store
from farm.results.storage.logs import JobLog, read


@dataclass(frozen=True)
class Space:
    bytes: int
    freed_bytes: int = 0
    """Of `bytes`. In a dry run, what would be."""
    error: str | None = None


@dataclass(frozen=True)
class Pruned:
    runs: tuple[str, ...]
    controller: Mapping[str, Space]
    """By kind of file."""
    devices: Mapping[str, Space] = field(default_factory=dict)


def logs(run: str = "latest") -> list[JobLog]:
    with Store() as store:
        run_id = store.resolve(run)
        return [read(run_id, job) for job in store.plan(run_id).jobs]


def prune(older_than: float, dry_run: bool = False) -> Pruned:
    """Prune the controller. A run stays while it runs or is timed against, or a gate may need it."""
    before = time.time() - older_than
    places = {
        "results": [*folders.home().glob("results.db*")],
        "kept artifacts": [folders.kept()],
        "logs": [folders.logs()],
        "tuning records": [folders.records()],
        "build cache": [folders.cache()],
    }
    sizes = {kind: size_of(paths) for kind, paths in places.items()}
    with Store() as store:
        in_use = runs_in_use(store)
        old = [run_id for run_id in store.unnamed_runs(before) if run_id not in in_use]
        staying = {run.id for run in store.runs(2**62)} - set(old)
        old_logs = [
            f
            for f in folders.logs().glob("*")
            if f.name not in staying and (f.name in old or f.stat().st_mtime < before)
        ]
        freed = {
            "results": store.bytes_of(old),
            "kept artifacts": kept.remove(old, dry_run),
            "logs": size_of(old_logs),
        }
        if not dry_run:
            for folder in old_logs:
                shutil.rmtree(folder)
            store.remove(old, before)  # Last, since on a full disk it needs the room that the others left.
    return Pruned(
        tuple(old), {kind: Space(size, min(freed.get(kind, 0), size)) for kind, size in sizes.items()}
    )


def prune_devices(
    execute: Callable[[str, list[str]], list[CommandResult]],
    devices: Sequence[Device],
    older_than: float,
    dry_run: bool,
) -> dict[str, Space]:
    """Remove the artifacts and engines' libraries that no job has used for that long."""
    found = {}
    for workdir in {device.workdir for device in devices if device.managed}:
        names = [device.name for device in devices if device.managed and device.workdir == workdir]
        for result in execute(pruning_script(workdir, older_than, dry_run), names):
            if result.ok:
                used, freed = map(int, result.stdout.split())
                found[result.device] = Space(used * 1024, freed * 1024)
            else:
                found[result.device] = Space(
                    0, error=result.error or result.stderr.decode(errors="replace").strip()
                )
    return dict(sorted(found.items()))
