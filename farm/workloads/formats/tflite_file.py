"""TensorFlow Lite files: their inputs, and what LiteRT computes from them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from farm.core.errors import BuildFailed, InputError, Unsupported
from farm.core.workload import TfliteModel
from farm.workloads import onnx_inputs
from farm.workloads.formats import extras
from farm.workloads.tensors import Array


@dataclass(frozen=True)
class Node:
    operator: str
    title: str
    outputs: tuple[int, ...]
    """Which of the model's outputs it gives."""


def inputs(definition: TfliteModel) -> dict[str, Array]:
    """In the shapes that the file has: those of its inner tensors are stored too, and TVM goes by them."""
    declared = [
        onnx.helper.make_tensor_value_info(
            each["name"],
            onnx.helper.np_dtype_to_tensor_dtype(np.dtype(each["dtype"])),
            each["shape"].tolist(),
        )
        for each in _interpreter(definition.tflite).get_input_details()
    ]
    graph, given = onnx.GraphProto(input=declared), onnx_inputs.given_arrays(definition.inputs)
    return onnx_inputs.arrays(graph, onnx_inputs.resolve(graph, definition, given), given)


def input_names(file: Path) -> list[str]:
    return [each["name"] for each in _interpreter(file).get_input_details()]


def is_quantized(file: Path) -> bool:
    return any(
        len(each["quantization_parameters"]["scales"]) for each in _interpreter(file).get_tensor_details()
    )


def nodes(file: Path) -> list[Node]:
    """Return the operators of its main graph, and then those of the others."""
    from ai_edge_litert import schema_py_generated as schema

    names = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}
    model, found = schema.Model.GetRootAs(file.read_bytes()), []
    for part, graph in enumerate(map(model.Subgraphs, range(model.SubgraphsLength()))):
        results = [graph.Outputs(n) for n in range(graph.OutputsLength())] if part == 0 else []
        for number, operator in enumerate(map(graph.Operators, range(graph.OperatorsLength()))):
            code = model.OperatorCodes(operator.OpcodeIndex())
            name = names.get(max(code.BuiltinCode(), code.DeprecatedBuiltinCode()), "CUSTOM")
            gives = {operator.Outputs(n) for n in range(operator.OutputsLength())}
            title = f"node {number} ({name})" + (f" of subgraph {part}" if part else "")
            found.append(Node(name, title, tuple(n for n, result in enumerate(results) if result in gives)))
    return found


def outputs(file: Path, arrays: Sequence[Array]) -> list[Array]:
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
    extras.require("tflite", file)
    from ai_edge_litert.interpreter import Interpreter

    try:
        return Interpreter(model_content=file.read_bytes(), num_threads=1)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{file} is damaged, or no TensorFlow Lite model: {str(error).strip()}") from None
