"""Lets TVM's own MetaSchedule builder make files that a device without a compiler can load."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tvm

from farm.compiler import codegen, targets
from farm.core.lab.device import Target
from farm.core.runs.artifact import LIBRARY


def exporter(target: Target | str | tvm.target.Target) -> Callable[[Any], str]:
    """For `LocalBuilder(f_export=...)`: links on this machine, for `target`'s."""
    platform = targets.resolve(target.export() if isinstance(target, tvm.target.Target) else target, None)

    def export(module: Any) -> str:
        # MetaSchedule removes the file's folder after the trial.
        path = Path(tempfile.mkdtemp(prefix="farm-trial-")) / LIBRARY
        codegen.link(module, path, platform)
        return str(path)

    return export
