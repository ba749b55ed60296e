"""An IRModule or a PrimFunc that is given in place of a workload."""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path
from typing import Any

from farm.core.errors import InputError
from farm.core.runs.bundle import store_copy
from farm.core.runs.workload import PythonKernel, UserFunction, Workload
from farm.core.system import folders

_SOURCE = "import tvm\n\n\ndef build():\n    return tvm.ir.load_json({saved!r})\n"


def as_argument(given: Any) -> str | Path | Workload:
    """It becomes a `python` workload, of a file in the cache that gives it back."""
    if isinstance(given, str | Path | Workload):
        return given
    tvm = sys.modules.get("tvm")
    if tvm is None or not isinstance(given, tvm.IRModule | tvm.tirx.PrimFunc):
        raise InputError(
            f"a workload is a name, a file, a Workload, an IRModule or a PrimFunc, not {type(given).__name__}"
        )
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(_SOURCE.format(saved=tvm.ir.save_json(given)))
        file.flush()
        copy = folders.sources() / store_copy(folders.sources(), Path(file.name))
    name = "module" if isinstance(given, tvm.IRModule) else str(given.attrs.get("global_symbol", "kernel"))
    return Workload(name, PythonKernel(UserFunction(copy, "build")))
