"""The earlier runs that running ones are being timed against, and that must therefore stay."""

import contextlib

from farm.core.errors import FarmError
from farm.jobs import control_files
from farm.results import Store


def baselines_in_use() -> set[str]:
    found = set()
    for run_id in control_files.running_runs():
        with contextlib.suppress(FarmError), Store() as store:  # It may not be stored yet.
            if against := store.plan(run_id).against:
                found.add(against)
    return found
