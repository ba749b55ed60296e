"""A file's text, in UTF-8 or in the encoding that its byte-order mark names."""

from __future__ import annotations

import codecs
from dataclasses import dataclass
from pathlib import Path

from farm.config import limits
from farm.core.errors import InputError, suggestion

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)


@dataclass(frozen=True)
class Encoding:
    codec: str = "utf-8"
    mark: bytes = b""

    def encode(self, text: str) -> bytes:
        return self.mark + text.encode(self.codec)


def read_text(path: Path) -> tuple[str, Encoding]:
    data = _read_bytes(path)
    encoding = _encoding(data)
    data = data.removeprefix(encoding.mark)
    try:
        return data.decode(encoding.codec), encoding
    except UnicodeDecodeError as error:
        # Legacy code pages cannot be told apart, and a wrong guess would change names and paths.
        line = data[: error.start].decode(encoding.codec).count("\n") + 1
        raise InputError(
            f"{path}:{line}: byte 0x{data[error.start]:02x} is not {encoding.codec.upper()}; "
            "if this is a YAML or JSON file, save it as UTF-8"
        ) from None


def missing_file(path: Path) -> str:
    """Says that there is no such file, naming the nearest one beside it."""
    try:
        beside = sorted(entry.name for entry in path.parent.iterdir() if entry.suffix)
    except OSError:
        beside = []
    hint = suggestion(path.name, beside)
    return f"no such file; {hint}" if hint.endswith("?") else "no such file"


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limits.FILE_BYTES + 1)
    except FileNotFoundError:
        raise InputError(f"{path}: {missing_file(path)}") from None
    except IsADirectoryError:
        raise InputError(f"{path}: is a folder; name a YAML or JSON file") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    if len(data) > limits.FILE_BYTES:
        raise InputError(f"{path}: is larger than the limit of {limits.FILE_BYTES >> 20} MiB")
    return data


def _encoding(data: bytes) -> Encoding:
    for mark, codec in _MARKS:
        if data.startswith(mark):
            return Encoding(codec, mark)
    return Encoding()
