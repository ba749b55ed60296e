"""The case of each kind of workload that needs no engine to make one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from farm.core.artifact import Reference
from farm.core.errors import BuildFailed
from farm.core.stages import Stages
from farm.core.workload import Conv2d, Matmul, Network, OnnxModel, Tensor, UserFunction
from farm.workloads import (
    networks,
    onnx_file,
    onnx_inputs,
    onnx_runtime,
    operators,
    tensors,
    tolerance,
)
from farm.workloads.case import Case
from farm.workloads.user_code import UserCode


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
    reference = Reference("onnxruntime", tolerance.for_network(network.dtype), is_network=True)
    return case.expecting([array.astype(network.dtype) for array in outputs], reference)


def onnx_case(definition: OnnxModel, stages: Stages, with_reference: bool, scratch: Path) -> Case:
    with stages("load"):
        model = onnx_file.read(definition.onnx)
        given = onnx_inputs.given_arrays(definition.inputs)
        shapes = onnx_inputs.resolve(model.graph, definition, given)
        onnx_inputs.fix_shapes(model.graph, shapes)
        inputs = onnx_inputs.arrays(model.graph, shapes, given)
        model = onnx_file.complete(model, definition.onnx)
        reference = Reference(
            "onnxruntime", tolerance.for_user_code(onnx_file.dtypes(model.graph)), is_network=True
        )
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


def opaque_case(
    args: Sequence[Tensor], reference: UserFunction | None, in_place: tuple[int, ...], code: UserCode
) -> Case:
    """Of a function whose code does not show its outputs. They are what its reference does not take."""
    if reference is None:
        return Case.seeded(args)
    count = code.argument_count(reference)
    count = len(args) - (not in_place) if count is None else count
    outputs = tuple(range(count, len(args)))
    if count > len(args) or not (outputs or in_place) or any(index >= count for index in in_place):
        raise BuildFailed(
            f"{reference.file}: {reference.function} must take the leading arguments that are inputs or "
            f"`in_place`, and return those of the {len(args)} that are written"
        )
    case = Case.seeded(args, outputs, in_place)
    return with_numpy_reference(case, reference, code, [args[index] for index in case.written])


def with_numpy_reference(
    case: Case, reference: UserFunction, code: UserCode, results: Sequence[Tensor]
) -> Case:
    arrays = code.arrays(reference, case.inputs.values())
    if tensors.has_nan(arrays):
        case = case.without_signs()
        arrays = code.arrays(reference, case.inputs.values())
    got, wanted = [list(array.shape) for array in arrays], [list(tensor.shape) for tensor in results]
    if got != wanted:
        raise BuildFailed(
            f"{reference.file}: {reference.function} returns the shapes {got}, but the outputs are {wanted}"
        )
    expected = [array.astype(tensor.dtype) for array, tensor in zip(arrays, results, strict=True)]
    allowed = tolerance.for_user_code(tensor.dtype for tensor in (*case.args, *results))
    return case.expecting(expected, Reference("numpy", allowed))
