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
    from farm.api.export import build as build
    from farm.api.export import export as export
    from farm.api.export import export_stored as export_stored
    from farm.api.fleet import Fleet as Fleet
    from farm.api.fleet import connect as connect
    from farm.api.leases import CommandResult as CommandResult
    from farm.api.planning import kept_run as kept_run
    from farm.api.probing import Probe as Probe
    from farm.api.probing import approve_host_keys as approve_host_keys
    from farm.api.probing import probe as probe
    from farm.api.probing import probe_capture as probe_capture
    from farm.api.service import Service as Service
    from farm.api.service import Standing as Standing
    from farm.api.upkeep import Pruned as Pruned
    from farm.api.upkeep import logs as logs
    from farm.api.upkeep import prune as prune
    from farm.cluster.node import run_node as run_node
    from farm.compiler.exporter import exporter as exporter
    from farm.config import load_inventory as load_inventory
    from farm.config import load_workloads as load_workloads
    from farm.core.artifact import Explanation as Explanation
    from farm.core.device import Backend as Backend
    from farm.core.device import Device as Device
    from farm.core.device import Inventory as Inventory
    from farm.core.device import Local as Local
    from farm.core.device import RpcServer as RpcServer
    from farm.core.device import Ssh as Ssh
    from farm.core.device import TrackerKey as TrackerKey
    from farm.core.errors import FarmError as FarmError
    from farm.core.errors import InputError as InputError
    from farm.core.errors import Status as Status
    from farm.core.job import Progress as Progress
    from farm.core.job import RunOptions as RunOptions
    from farm.core.job import Sampling as Sampling
    from farm.core.result import Interrupted as Interrupted
    from farm.core.result import Result as Result
    from farm.core.result import Run as Run
    from farm.core.status import FarmStatus as FarmStatus
    from farm.core.workload import Compute as Compute
    from farm.core.workload import Conv2d as Conv2d
    from farm.core.workload import Cosine as Cosine
    from farm.core.workload import Engine as Engine
    from farm.core.workload import Library as Library
    from farm.core.workload import Matmul as Matmul
    from farm.core.workload import Network as Network
    from farm.core.workload import OnnxModel as OnnxModel
    from farm.core.workload import PythonKernel as PythonKernel
    from farm.core.workload import Schedule as Schedule
    from farm.core.workload import Suite as Suite
    from farm.core.workload import Tensor as Tensor
    from farm.core.workload import TfliteModel as TfliteModel
    from farm.core.workload import TorchProgram as TorchProgram
    from farm.core.workload import UserFunction as UserFunction
    from farm.core.workload import Workload as Workload
    from farm.devices.host_keys import HostKey as HostKey
    from farm.jobs.checkup import Checkup as Checkup
    from farm.jobs.control_files import drain as drain
    from farm.jobs.control_files import drain_reasons as drain_reasons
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
    "core.status": "FarmStatus",
    "core.artifact": "Explanation",
    "core.workload": "Compute Conv2d Cosine Engine Library Matmul Network OnnxModel PythonKernel Schedule "
    "Suite Tensor TfliteModel TorchProgram UserFunction Workload",
    "core.device": "Backend Device Inventory Local RpcServer Ssh TrackerKey",
    "api.upkeep": "Pruned prune logs",
    "api.leases": "CommandResult",
    "compiler.exporter": "exporter",
    "config": "load_inventory load_workloads",
    "core.errors": "FarmError InputError Status",
    "core.job": "Progress RunOptions Sampling",
    "core.result": "Interrupted Result Run",
    "devices.host_keys": "HostKey",
    "api.planning": "kept_run",
    "api.explain": "explain",
    "api.export": "build Export export export_stored",
    "api.fleet": "Fleet connect",
    "api.probing": "Probe approve_host_keys probe probe_capture",
    "jobs.checkup": "Checkup",
    "jobs.profiling": "Profile",
    "jobs.control_files": "drain_reasons drain drained undrain",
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
