"""Verified Apache TVM benchmarks on a fleet of devices. docs/python.md is the reference.

Names are loaded on first use, because TVM and Ray take seconds to import.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from farm.api.arguments import cancel as cancel
    from farm.api.arguments import check_label as check_label
    from farm.api.arguments import load_suite as load_suite
    from farm.api.discovery import current_inventory as current_inventory
    from farm.api.discovery import find_served as find_served
    from farm.api.explain import explain as explain
    from farm.api.export import Export as Export
    from farm.api.export import export as export
    from farm.api.export import export_stored as export_stored
    from farm.api.fleet import Fleet as Fleet
    from farm.api.fleet import connect as connect
    from farm.api.planning import kept_run as kept_run
    from farm.api.probing import Probe as Probe
    from farm.api.probing import approve_host_keys as approve_host_keys
    from farm.api.probing import probe as probe
    from farm.api.probing import probe_capture as probe_capture
    from farm.api.service import Service as Service
    from farm.api.service import Standing as Standing
    from farm.cluster.node import run_node as run_node
    from farm.compiler.exporter import exporter as exporter
    from farm.config import load_inventory as load_inventory
    from farm.config import load_workloads as load_workloads
    from farm.core.errors import FarmError as FarmError
    from farm.core.errors import InputError as InputError
    from farm.core.errors import Status as Status
    from farm.core.job import RunOptions as RunOptions
    from farm.core.job import Sampling as Sampling
    from farm.core.result import Interrupted as Interrupted
    from farm.core.result import Result as Result
    from farm.core.result import Run as Run
    from farm.devices.host_keys import HostKey as HostKey
    from farm.jobs.checkup import Checkup as Checkup
    from farm.jobs.control_files import drain as drain
    from farm.jobs.control_files import drained as drained
    from farm.jobs.control_files import undrain as undrain
    from farm.jobs.profiling import Profile as Profile
    from farm.results import Store as Store
    from farm.results import compare as compare
    from farm.tuning.api import tune as tune
    from farm.tuning.outcome import Tuning as Tuning
    from farm.tuning.outcome import TuningFailed as TuningFailed
    from farm.tuning.outcome import TuningInterrupted as TuningInterrupted

_MODULES = {
    "compiler.exporter": "exporter",
    "config": "load_inventory load_workloads",
    "core.errors": "FarmError InputError Status",
    "core.job": "RunOptions Sampling",
    "core.result": "Interrupted Result Run",
    "devices.host_keys": "HostKey",
    "api.planning": "kept_run",
    "api.explain": "explain",
    "api.export": "Export export export_stored",
    "api.fleet": "Fleet connect",
    "api.probing": "Probe approve_host_keys probe probe_capture",
    "jobs.checkup": "Checkup",
    "jobs.profiling": "Profile",
    "jobs.control_files": "drain drained undrain",
    "api.arguments": "cancel check_label load_suite",
    "cluster.node": "run_node",
    "api.discovery": "current_inventory find_served",
    "api.service": "Service Standing",
    "results": "Store compare",
    "tuning.api": "tune",
    "tuning.outcome": "Tuning TuningFailed TuningInterrupted",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("tvm-farm")
        if name not in _HOMES:
            raise AttributeError(f"module 'farm' has no attribute {name!r}")
        return getattr(importlib.import_module(f"farm.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
