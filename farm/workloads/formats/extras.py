"""The optional packages that reading a format needs."""

from __future__ import annotations

from importlib import util
from pathlib import Path

from farm.core.errors import InputError

MODULES = {"torch": ("torch", "onnxscript"), "tflite": ("tflite", "ai_edge_litert")}
"""By extra."""
_PACKAGES = {"torch": "torch onnxscript", "tflite": "tflite ai-edge-litert"}


def require(extra: str, file: Path) -> None:
    if missing := [name for name in MODULES[extra] if util.find_spec(name) is None]:
        # It names the packages, because the farm's own name on PyPI belongs to somebody else.
        raise InputError(
            f"reading {file.name} needs {' and '.join(missing)}; run `pip install {_PACKAGES[extra]}`"
        )
