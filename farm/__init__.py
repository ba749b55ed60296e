"""Verified Apache TVM benchmarks on a fleet of devices. docs/python.md is the reference.

__init__.pyi lists the names. Each is loaded on first use, because TVM takes seconds to import, and
`farm --on` must work with no other package installed.
"""

import importlib
import re
from pathlib import Path

_LISTED = re.findall(
    r"^from (\S+) import (\w+)", Path(__file__).with_suffix(".pyi").read_text(), re.MULTILINE
)
_HOMES: dict[str, str] = {name: module for module, name in _LISTED}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("tvm-farm")
    if name not in _HOMES:
        raise AttributeError(f"module 'farm' has no attribute {name!r}")
    if _HOMES[name] == ".":
        return importlib.import_module(f"farm.{name}")
    return getattr(importlib.import_module(_HOMES[name], "farm"), name)


def __dir__() -> list[str]:
    return __all__
