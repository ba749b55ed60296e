"""The optional packages that reading a format needs."""

from __future__ import annotations

from importlib import util
from pathlib import Path

from farm.core.errors import InputError

MODULES = {"torch": ("torch", "onnxscript"), "tflite": ("tflite", "ai_edge_litert")}
"""By extra."""


def require(extra: str, file: Path) -> None:
    if missing := [name for name in MODULES[extra] if util.find_spec(name) is None]:
        raise InputError(
            f"reading {file.name} needs {' and '.join(missing)}; run `pip install 'tvm-farm[{extra}]'`"
        )
