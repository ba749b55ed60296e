"""Names a workload by what it computes: its definition and its files' content, not its name or paths."""

from __future__ import annotations

import ast
import dataclasses
import functools
import hashlib
import json
import mmap
import re
from collections.abc import Mapping
from pathlib import Path

from farm.core.bundle import file_sha256
from farm.core.errors import InputError
from farm.core.parsing import despite_other_threads
from farm.core.workload import OnnxModel, UserFunction, Workload

# How protobuf encodes an ONNX tensor's {key: "location", value: NAME}, up to NAME's length. Searching
# for it spares importing onnx and parsing the weights.
_EXTERNAL_DATA = re.compile(rb"\x0a\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x7f])")


def digest(workload: Workload) -> str:
    try:
        described = _describe(workload.definition)
    except OSError as error:
        where = f"{workload.origin}: " if workload.origin else ""
        raise InputError(f"{where}cannot read {error.filename}: {error.strerror}") from None
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:32]


def _describe(value: object) -> object:
    if isinstance(value, Path):
        return _content(value, _stamp(value))
    if isinstance(value, UserFunction):
        return [value.function, [_describe(file) for file in _with_imports(value.file)]]
    if dataclasses.is_dataclass(value):
        fields = {field.name: _describe(getattr(value, field.name)) for field in dataclasses.fields(value)}
        if isinstance(value, OnnxModel):
            fields["data"] = [_describe(file) for file in _external_data(value.onnx, _stamp(value.onnx))]
        return [type(value).__name__, fields]
    if isinstance(value, Mapping):
        return {key: _describe(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_describe(item) for item in value]
    return value


def _stamp(file: Path) -> object:
    """Changes whenever the file does. A small file can be rewritten within one tick of the clock."""
    status = file.stat()
    if status.st_size < 1 << 20:
        return object()
    return status.st_ino, status.st_size, status.st_ctime_ns


@functools.lru_cache(maxsize=256)
def _content(file: Path, stamp: object) -> str:
    return file_sha256(file)


@functools.lru_cache(maxsize=256)
def _external_data(model: Path, stamp: object) -> tuple[Path, ...]:
    if not model.stat().st_size:
        return ()
    names = set()
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for match in _EXTERNAL_DATA.finditer(data):
            length = sum((byte & 0x7F) << (7 * place) for place, byte in enumerate(match[1]))
            names.add(data[match.end() : match.end() + length].decode(errors="replace"))
    return tuple(filter(Path.is_file, (model.parent / name for name in sorted(names))))


def _with_imports(script: Path) -> list[Path]:
    """A Python file and the modules beside it that it imports, directly or not."""
    files = [script]
    for file in files:
        for name in _imported_names(file):
            package = script.parent / name
            beside = [script.parent / f"{name}.py"]
            if (package / "__init__.py").is_file():
                beside += sorted(package.rglob("*.py"))
            files += [module for module in beside if module.is_file() and module not in files]
    return files


def _imported_names(file: Path) -> list[str]:
    try:
        tree = despite_other_threads(lambda: ast.parse(file.read_bytes()))
    except (SyntaxError, ValueError):
        return []
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            names.append(node.module)
    return [name.partition(".")[0] for name in names]
