"""Runs a TFLite file on this machine, with LiteRT."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from farm.core.errors import BuildFailed, Unsupported
from farm.workloads.tensors import Array


def outputs(content: bytes, inputs: Sequence[Array]) -> list[Array]:
    """Return the outputs of the file's first graph, which is resized for these inputs."""
    interpreter = _invoked(content, inputs, keeps_tensors=False)
    return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]


def rounded_tensors(content: bytes, inputs: Sequence[Array]) -> dict[str, Array]:
    """Return the quantised tensors of that graph, each of which has a name of its own."""
    interpreter = _invoked(content, inputs, keeps_tensors=True)
    details = interpreter.get_tensor_details()
    uses, found = Counter(each["name"] for each in details), {}
    for each in details:
        if uses[each["name"]] == 1 and each["quantization"][0] and np.dtype(each["dtype"]).itemsize <= 2:
            with contextlib.suppress(ValueError):  # A kernel's scratch space holds no values.
                found[each["name"]] = interpreter.get_tensor(each["index"])
    return found


def _invoked(content: bytes, inputs: Sequence[Array], keeps_tensors: bool) -> Any:
    # XNNPACK would keep the tensors between its own layers to itself.
    kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES if keeps_tensors else OpResolverType.AUTO
    try:
        interpreter = Interpreter(
            model_content=content,
            num_threads=1,
            experimental_op_resolver_type=kernels,
            experimental_preserve_all_tensors=keeps_tensors,
        )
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
        return interpreter
    except (RuntimeError, ValueError) as error:
        if "unresolved custom op" in str(error) or "Select TensorFlow op" in str(error):
            raise Unsupported(f"LiteRT cannot load the model: {_cause(error)}") from None
        raise BuildFailed(
            f"LiteRT cannot run the model on these inputs; give real `inputs`: {_cause(error)}"
        ) from None


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:600]
