"""The runs whose kept artifacts a gate may need, and that must therefore stay."""

import contextlib

from farm.core.errors import FarmError
from farm.engines import kept
from farm.jobs import control_files
from farm.results import Store


def runs_in_use(store: Store) -> set[str]:
    """Return the runs that are running, and those whose artifacts they are timing."""
    found = set(control_files.running_runs())
    for run_id in list(found):
        with contextlib.suppress(FarmError):  # It may not be stored yet.
            found |= {job.variant.kept for job in store.plan(run_id).jobs if job.variant.kept}
    return found


def enforce_kept_limit(store: Store, limit_bytes: float) -> None:
    """Remove kept artifacts until the rest fit, or until only those are left that a gate may need."""

    def needs() -> kept.Needs:
        in_use = runs_in_use(store)  # First, so that a run that ends meanwhile is among the baselines.
        good = [job for job in store.labelled_jobs() if job.ok]
        return kept.Needs(in_use, {j.run for j in good}, {j.run for j in good if j.against_other_label})

    kept.prune(limit_bytes, needs)
