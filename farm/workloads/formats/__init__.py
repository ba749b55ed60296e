"""The formats of model files. Each has a file here, and a line in `farm.registry`."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from farm.core.runs.model_file import ONNX, Reading, formats
from farm.core.runs.stages import Stages


@dataclass(frozen=True, kw_only=True)
class Untranslated(Reading):
    """Engines read such a file in its own language. Its `model` has only the inputs."""

    is_quantized: bool
    output_nodes: Mapping[int, str]
    """The title of the node that gives each output."""
    random_nodes: Sequence[str]


@functools.lru_cache(maxsize=1)
def untranslated(model: Path) -> Untranslated | None:
    """Return what a case's model holds, or None if it is in ONNX."""
    kind = formats()[model.suffix]
    read = None if kind.language == ONNX else kind(model).read(Stages())
    return read if isinstance(read, Untranslated) else None
