"""TensorFlow Lite files. LiteRT gives their reference."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from farm.core.errors import BuildFailed, InputError, Unsupported
from farm.core.runs.model_file import ModelFile, Shapes
from farm.core.runs.stages import Stages
from farm.workloads.formats import Untranslated


@dataclass(frozen=True)
class TfliteModel(ModelFile):
    key, suffix, needs, language = "tflite", ".tflite", ("tflite", "ai-edge-litert"), "TFLite"

    tflite: Path
    shapes: Shapes = field(default_factory=dict)
    inputs: Path | None = None

    def read(self, stages: Stages) -> Untranslated:
        self.require_packages()
        with stages("load"):
            interpreter = _interpreter(self.tflite)
            nodes, tensors = list(_nodes(self.tflite)), interpreter.get_tensor_details()
            return Untranslated(
                _with_inputs_alone(interpreter),
                "LiteRT",
                functools.partial(_outputs, self.tflite),
                is_quantized=any(len(each["quantization_parameters"]["scales"]) for each in tensors),
                output_nodes={number: title for title, outputs in nodes for number in outputs},
                random_nodes=[title for title, _ in nodes if "(RANDOM_" in title or "(MULTINOMIAL" in title],
            )


def _with_inputs_alone(interpreter: Any) -> Any:
    """The inputs keep the file's shapes, since TVM goes by those that it stores for its inner tensors."""
    import numpy as np
    from onnx import GraphProto, ModelProto, helper

    declared = [
        helper.make_tensor_value_info(
            each["name"], helper.np_dtype_to_tensor_dtype(np.dtype(each["dtype"])), each["shape"].tolist()
        )
        for each in interpreter.get_input_details()
    ]
    return ModelProto(graph=GraphProto(input=declared))


def _nodes(file: Path) -> Iterator[tuple[str, list[int]]]:
    """Yield the title of each operator, and which of the model's outputs it gives."""
    from ai_edge_litert import schema_py_generated as schema

    names = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}
    model = schema.Model.GetRootAs(file.read_bytes())
    for part, graph in enumerate(map(model.Subgraphs, range(model.SubgraphsLength()))):
        results = [graph.Outputs(n) for n in range(graph.OutputsLength())] if part == 0 else []
        for number, operator in enumerate(map(graph.Operators, range(graph.OperatorsLength()))):
            code = model.OperatorCodes(operator.OpcodeIndex())
            name = names.get(max(code.BuiltinCode(), code.DeprecatedBuiltinCode()), "CUSTOM")
            gives = {operator.Outputs(n) for n in range(operator.OutputsLength())}
            title = f"node {number} ({name})" + (f" of subgraph {part}" if part else "")
            yield title, [n for n, result in enumerate(results) if result in gives]


def _outputs(file: Path, arrays: Sequence[Any]) -> list[Any]:
    interpreter = _interpreter(file)
    try:
        interpreter.allocate_tensors()
    except RuntimeError as error:
        raise Unsupported(f"LiteRT cannot load the model: {' '.join(str(error).split())}") from None
    try:
        for each, array in zip(interpreter.get_input_details(), arrays, strict=True):
            interpreter.set_tensor(each["index"], array)
        interpreter.invoke()
    except RuntimeError as error:
        raise BuildFailed(
            f"LiteRT cannot run the model on these inputs; give real `inputs`: {error}"
        ) from None
    return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]


def _interpreter(file: Path) -> Any:
    from ai_edge_litert.interpreter import Interpreter

    try:
        return Interpreter(model_content=file.read_bytes(), num_threads=1)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{file} is damaged, or no TensorFlow Lite model: {str(error).strip()}") from None
