"""ONNX files, whose weights may lie in other files."""

from __future__ import annotations

import mmap
import re
from dataclasses import dataclass, field
from pathlib import Path

from farm.core.runs.model_file import ModelFile, Reading, Shapes
from farm.core.runs.stages import Stages

# How protobuf encodes an ONNX tensor's {key: "location", value: NAME}, up to NAME's length. Searching
# for it spares importing onnx and parsing the weights.
_EXTERNAL_DATA = re.compile(rb"\x0a\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x7f])")


@dataclass(frozen=True)
class OnnxModel(ModelFile):
    key, suffix = "onnx", ".onnx"

    onnx: Path
    shapes: Shapes = field(default_factory=dict)
    inputs: Path | None = None

    def read(self, stages: Stages) -> Reading:
        from farm.workloads import non_tensors, onnx_file, onnx_inputs

        with stages("load"):
            if non_tensors.has_any((model := onnx_file.read(self.onnx)).graph):
                return non_tensors.wrapped(model, onnx_inputs.given_arrays(self.inputs))
            return Reading(model)

    @staticmethod
    def named_files(file: Path) -> tuple[Path, ...]:
        if not file.stat().st_size:
            return ()
        names = set()
        with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as data:
            for match in _EXTERNAL_DATA.finditer(data):
                length = sum((byte & 0x7F) << (7 * place) for place, byte in enumerate(match[1]))
                names.add(data[match.end() : match.end() + length].decode(errors="replace"))
        return tuple(filter(Path.is_file, (file.parent / name for name in sorted(names))))
