"""Names a workload by what it computes: its definition and its files' content, not its name or paths."""

from __future__ import annotations

import ast
import dataclasses
import functools
import hashlib
import json
import mmap
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from farm.core.bundle import file_sha256
from farm.core.errors import InputError
from farm.core.parsing import despite_other_threads
from farm.core.workload import Definition, OnnxModel, UserFunction, Workload

# How protobuf encodes an ONNX tensor's {key: "location", value: NAME}, up to NAME's length. Searching
# for it spares importing onnx and parsing the weights.
_EXTERNAL_DATA = re.compile(rb"\x0a\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x7f])")


def digest(workload: Workload, copies: Mapping[str, str] | None = None) -> str:
    """`copies` gives the hashes of files that have been read already, by their paths."""
    if workload.snapshot:
        return workload.snapshot.digest
    try:
        described = _describe(workload.definition, copies or {})
        # Each optional part counts only where it is set, so a new one changes no digest that is stored.
        for part in filter(None, (workload.samples, workload.params)):
            described = [described, _describe(part, copies or {})]
    except OSError as error:
        where = f"{workload.origin}: " if workload.origin else ""
        raise InputError(f"{where}cannot read {error.filename}: {error.strerror}") from None
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:32]


def data_files(definition: Definition) -> list[Path]:
    """All that it is made from but Python."""
    files = [value for value in vars(definition).values() if isinstance(value, Path)]
    if isinstance(definition, OnnxModel):
        files += _external_data(definition.onnx, _stamp(definition.onnx))
    return files


def content(file: Path) -> str:
    return _content(file, _stamp(file))


def _describe(value: object, copies: Mapping[str, str]) -> object:
    def each(items: Iterable[object]) -> list[object]:
        return [_describe(item, copies) for item in items]

    if isinstance(value, Path):
        return copies.get(str(value)) or content(value)
    if isinstance(value, UserFunction):
        return [value.function, each(with_imports(value.file))]
    if dataclasses.is_dataclass(value):
        fields = {name: _describe(field, copies) for name, field in vars(value).items()}
        if isinstance(value, OnnxModel):
            fields["data"] = each(_external_data(value.onnx, _stamp(value.onnx)))
        return [type(value).__name__, fields]
    if isinstance(value, Mapping):
        return dict(zip(value, each(value.values()), strict=True))
    return each(value) if isinstance(value, tuple | list) else value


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


def with_imports(script: Path) -> list[Path]:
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
