"""The case of each kind of workload that needs no engine to make one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from farm.core.artifact import Reference
from farm.core.errors import BuildFailed
from farm.core.stages import Stages
from farm.core.workload import (
    Conv2d,
    Matmul,
    ModelFile,
    Network,
    OnnxModel,
    Tensor,
    TfliteModel,
    TorchProgram,
    UserFunction,
)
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
from farm.workloads.formats import tflite_file, torch_file
from farm.workloads.tensors import Array
from farm.workloads.user_code import UserCode

BY_DEFINITION = "onnx.reference"
"""The source of outputs that ONNX's own implementation computed."""
_SMALL_MODEL_BYTES = 8 << 20
_NEWEST_OPSET = onnx.defs.onnx_opset_version()


def operator_case(operator: Matmul | Conv2d, stages: Stages, with_reference: bool) -> Case:
    with stages("load"):
        operands = operators.operands(operator)
        tensors.require_memory([*operands, operators.output(operator)])
        case = Case.seeded(operands)
    if not with_reference:
        return case
    with stages("reference"):
        allowed = tolerance.for_operator(operator.dtype, operators.terms(operator))
        expected = [operators.reference(operator, *case.inputs.values())]
        return case.expecting(expected, Reference("numpy", allowed, is_operator=True))


def network_case(
    network: Network, stages: Stages, with_reference: bool, scratch: Path, image: Array | None = None
) -> Case:
    """Its model is in float32, whatever the network's own type."""
    with stages("load"):
        path = onnx_runtime.save(networks.model(network), scratch)
        case = (
            Case.seeded([networks.image(network)])
            if image is None
            else Case.on([image.astype(network.dtype)])
        )
        case = replace(case, model=path)
    if not with_reference:
        return case
    with stages("reference"):
        outputs = onnx_runtime.outputs(path, {networks.INPUT: case.inputs[0].astype(np.float32)})
    reference = Reference("onnxruntime", tolerance.for_network(network.dtype), is_network=True)
    return case.expecting([array.astype(network.dtype) for array in outputs], reference)


def onnx_case(definition: OnnxModel, stages: Stages, with_reference: bool, scratch: Path) -> Case:
    with stages("load"):
        model = onnx_file.read(definition.onnx)
        inputs, given = _fix_inputs(model, definition)
        model = onnx_file.complete(model, definition.onnx)
        path = onnx_runtime.save(model, scratch)
    if not with_reference:
        return Case.on([*inputs.values()], path)
    allowed = tolerance.for_user_code(onnx_file.dtypes(model.graph))
    with stages("reference"):
        try:
            source, expected = _onnx_outputs(model, path, inputs)
        except onnx_runtime.CannotLoad as refusal:
            return _unverified(inputs, path, str(refusal))
        if tensors.has_nan(expected):
            inputs = _without_signs(inputs, given)
            source, expected = _onnx_outputs(model, path, inputs)
        if onnx_file.draws_numbers(model.graph) and (source != "onnxruntime" or _varies(path, inputs)):
            return _unverified(inputs, path, "its outputs are random on these inputs")
    return Case.on([*inputs.values()], path).expecting(expected, Reference(source, allowed, is_network=True))


def torch_case(definition: TorchProgram, stages: Stages, with_reference: bool, scratch: Path) -> Case:
    with stages("load"):
        program = torch_file.read(definition.torch)
    with stages("convert"):
        model = torch_file.to_onnx(program)
        if not (definition.shapes or definition.inputs):
            names = (value.name for value in model.graph.input)
            definition = replace(
                definition, shapes=dict(zip(names, torch_file.example_shapes(program), strict=True))
            )
        inputs, given = _fix_inputs(model, definition)
        path = onnx_runtime.save(model, scratch)
    if not with_reference:
        return Case.on([*inputs.values()], path)
    with stages("reference"):
        case = _expecting("PyTorch", functools.partial(torch_file.outputs, program), inputs, given)
    return replace(case, model=path)


def tflite_case(definition: TfliteModel, stages: Stages, with_reference: bool) -> Case:
    with stages("load"):
        inputs = tflite_file.inputs(definition)
    if not with_reference:
        return Case.on([*inputs.values()])
    with stages("reference"):
        given = onnx_inputs.given_arrays(definition.inputs)
        return _expecting("LiteRT", functools.partial(tflite_file.outputs, definition.tflite), inputs, given)


def _fix_inputs(model: onnx.ModelProto, definition: ModelFile) -> tuple[dict[str, Array], Collection[str]]:
    """All of them, and the names of those that the user gave."""
    given = onnx_inputs.given_arrays(definition.inputs)
    shapes = onnx_inputs.resolve(model.graph, definition, given)
    onnx_inputs.fix_shapes(model.graph, shapes)
    return onnx_inputs.arrays(model.graph, shapes, given), given.keys()


def _without_signs(inputs: Mapping[str, Array], given: Collection[str]) -> dict[str, Array]:
    """For a model that gives NaN on negative numbers."""
    return {name: array if name in given else tensors.without_sign(array) for name, array in inputs.items()}


def _expecting(
    source: str,
    compute: Callable[[Sequence[Array]], list[Array]],
    inputs: Mapping[str, Array],
    given: Collection[str],
) -> Case:
    arrays = [*inputs.values()]
    if tensors.has_nan(expected := compute(arrays)):
        arrays = [*_without_signs(inputs, given).values()]
        expected = compute(arrays)
    allowed = tolerance.for_user_code(array.dtype.name for array in (*arrays, *expected))
    return Case.on(arrays).expecting(expected, Reference(source, allowed, is_network=True))


def _unverified(inputs: Mapping[str, Array], model: Path, reason: str) -> Case:
    return replace(Case.on([*inputs.values()], model), warnings=(f"it is unverified because {reason}",))


def _onnx_outputs(model: onnx.ModelProto, path: Path, inputs: Mapping[str, Array]) -> tuple[str, list[Array]]:
    """A small model has a second source, for where onnxruntime fails or departs from the standard."""
    sources = {"onnxruntime": lambda: onnx_runtime.outputs(path, inputs)}
    size = sum(file.stat().st_size for file in path.parent.glob(f"{path.stem}.*"))
    if size <= _SMALL_MODEL_BYTES and max(used.version for used in model.opset_import) <= _NEWEST_OPSET:
        sources[BY_DEFINITION] = lambda: onnx_runtime.outputs_by_definition(onnx.load(path), inputs)
    failures = {}
    for name in reversed(sources) if any(map(onnx_runtime.departs, model.graph.node)) else sources:
        try:
            return name, sources[name]()
        except (onnx_runtime.CannotLoad, BuildFailed) as failure:
            failures[name] = failure
    raise failures["onnxruntime"]


def _varies(path: Path, inputs: Mapping[str, Array]) -> bool:
    session = onnx_runtime.session(path)
    first, second = (session.run(None, dict(inputs)) for _ in range(2))
    return not all(map(np.array_equal, first, second))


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
