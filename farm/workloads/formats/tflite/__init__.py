"""TensorFlow Lite files. They are translated into ONNX, and LiteRT gives their reference."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from farm.core.errors import Unsupported
from farm.core.runs.model_file import ModelFile, Reading, Shapes
from farm.core.runs.stages import Stages

if TYPE_CHECKING:
    from farm.workloads.formats.tflite.preparation import Prepared


@dataclass(frozen=True)
class TfliteModel(ModelFile):
    key, suffix, needs, language = "tflite", ".tflite", ("ai-edge-litert",), "TFLite"

    tflite: Path
    shapes: Shapes = field(default_factory=dict)
    inputs: Path | None = None
    signature: str = field(default="", metadata={"description": "Which of the file's signatures to run."})

    def check(self) -> Reading:
        prepared = self._prepared()
        from farm.workloads.formats.tflite import translation

        return Reading(translation.inputs_alone(prepared.model))

    def read(self, stages: Stages) -> Reading:
        with stages("load"):
            prepared = self._prepared()
            content = prepared.content()
            from farm.workloads.formats.tflite import translation
        with stages("convert"):
            try:
                model, untranslated = translation.to_onnx(prepared.model), ""
            except Unsupported as refusal:
                model, untranslated = translation.inputs_alone(prepared.model), str(refusal)
        return Reading(
            model,
            "LiteRT",
            functools.partial(self.run, content),
            original=content,
            untranslated=untranslated,
            initial=prepared.initial,
            warnings=tuple(prepared.warnings),
        )

    @staticmethod
    def run(original: bytes, inputs: Sequence[Any]) -> list[Any]:
        from farm.workloads.formats.tflite import interpreter

        return interpreter.outputs(original, inputs)

    @staticmethod
    def rounded_tensors(original: bytes, inputs: Sequence[Any]) -> dict[str, Any]:
        from farm.workloads.formats.tflite import interpreter

        return interpreter.rounded_tensors(original, inputs)

    def _prepared(self) -> Prepared:
        self.require_packages()
        from farm.workloads.formats.tflite.preparation import prepare

        return prepare(self.tflite, self.signature)
