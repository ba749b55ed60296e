"""Runs a TFLite file on this machine, with LiteRT."""

from __future__ import annotations

from collections.abc import Sequence

from ai_edge_litert.interpreter import Interpreter

from farm.core.errors import BuildFailed, Unsupported
from farm.workloads.tensors import Array


def outputs(content: bytes, inputs: Sequence[Array]) -> list[Array]:
    """Return the outputs of the file's first graph, which is resized for these inputs."""
    try:
        interpreter = Interpreter(model_content=content, num_threads=1)
        pairs = list(zip(interpreter.get_input_details(), inputs, strict=True))
        for declared, array in pairs:
            if tuple(declared["shape"]) != array.shape:
                interpreter.resize_tensor_input(declared["index"], array.shape)
        interpreter.allocate_tensors()
    except (RuntimeError, ValueError) as error:
        raise Unsupported(f"LiteRT cannot load the model: {_cause(error)}") from None
    try:
        for declared, array in pairs:
            interpreter.set_tensor(declared["index"], array)
        interpreter.invoke()
        return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]
    except (RuntimeError, ValueError) as error:
        if "unresolved custom op" in str(error) or "Select TensorFlow op" in str(error):
            raise Unsupported(f"LiteRT cannot load the model: {_cause(error)}") from None
        raise BuildFailed(
            f"LiteRT cannot run the model on these inputs; give real `inputs`: {_cause(error)}"
        ) from None


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:600]
