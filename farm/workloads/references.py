"""The case of each kind of workload that needs no engine to make one."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np

from farm.core.artifact import Reference
from farm.core.errors import BuildFailed
from farm.core.stages import Stages
from farm.core.workload import Conv2d, Library, Matmul, Network, OnnxModel
from farm.workloads import (
    networks,
    onnx_file,
    onnx_inputs,
    onnx_runtime,
    operators,
    tensors,
    tolerance,
    user_code,
)
from farm.workloads.case import Case


def operator_case(operator: Matmul | Conv2d, stages: Stages, with_reference: bool) -> Case:
    with stages("load"):
        operands = operators.operands(operator)
        tensors.require_memory([*operands, operators.output(operator)])
        case = Case.seeded(operands)
    if not with_reference:
        return case
    with stages("reference"):
        allowed = tolerance.for_operator(operator.dtype, operators.terms(operator))
        return case.expecting(
            [operators.reference(operator, *case.inputs.values())], Reference("numpy", allowed)
        )


def network_case(network: Network, stages: Stages, with_reference: bool, scratch: Path) -> Case:
    """Its model is in float32, whatever the network's own type."""
    with stages("load"):
        path = onnx_runtime.save(networks.model(network), scratch)
        case = replace(Case.seeded([networks.image(network)]), model=path)
    if not with_reference:
        return case
    with stages("reference"):
        outputs = onnx_runtime.outputs(path, {networks.INPUT: case.inputs[0].astype(np.float32)})
    reference = Reference("onnxruntime", tolerance.for_network(network.dtype))
    return case.expecting([array.astype(network.dtype) for array in outputs], reference)


def onnx_case(definition: OnnxModel, stages: Stages, with_reference: bool, scratch: Path) -> Case:
    with stages("load"):
        model = onnx_file.read(definition.onnx)
        given = onnx_inputs.given_arrays(definition.inputs)
        shapes = onnx_inputs.resolve(model.graph, definition, given)
        onnx_inputs.fix_shapes(model.graph, shapes)
        inputs = onnx_inputs.arrays(model.graph, shapes, given)
        model = onnx_file.complete(model, definition.onnx)
        reference = Reference("onnxruntime", tolerance.for_user_code(onnx_file.dtypes(model.graph)))
        path = onnx_runtime.save(model, scratch)
    case = Case.on([*inputs.values()], path)
    if not with_reference:
        return case
    with stages("reference"):
        try:
            expected = onnx_runtime.outputs(path, inputs)
        except onnx_runtime.CannotLoad as error:
            return replace(case, warnings=(f"it is unverified because {error}",))
        if tensors.has_nan(expected):
            inputs = {name: a if name in given else tensors.without_sign(a) for name, a in inputs.items()}
            expected = onnx_runtime.outputs(path, inputs)
    return Case.on([*inputs.values()], path).expecting(expected, reference)


def library_case(library: Library, stages: Stages) -> Case:
    args = library.args
    if library.reference is None:
        with stages("load"):
            return Case.seeded(args)
    with stages("reference"):
        count = user_code.argument_count(library.reference)
        count = len(args) - 1 if count is None else count
        if not 0 <= count < len(args):
            raise BuildFailed(
                f"{library.reference.file}: {library.reference.function} must take only the inputs, "
                f"and return the rest of the {len(args)} args of {library.function}"
            )
        case = Case.seeded(args, tuple(range(count, len(args))))
        expected = user_code.expected(library.reference, [*case.inputs.values()], args[count:])
        return case.expecting(
            expected, Reference("numpy", tolerance.for_user_code(arg.dtype for arg in args))
        )
