"""The case of each kind of workload that needs no engine to make one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from farm.core.errors import BuildFailed
from farm.core.runs.artifact import Reference
from farm.core.runs.model_file import ModelFile
from farm.core.runs.stages import Stages
from farm.core.runs.workload import Conv2d, Matmul, Network, Tensor, UserFunction
from farm.workloads import (
    networks,
    onnx_file,
    onnx_inputs,
    onnx_runtime,
    onnx_weights,
    operators,
    randomness,
    tensors,
    tolerance,
)
from farm.workloads.case import Case
from farm.workloads.tensors import Array
from farm.workloads.user_code import UserCode

BY_DEFINITION = "onnx.reference"
"""The source of outputs that ONNX's own implementation computed."""
RANDOM = "it is unverified because its outputs are random on these inputs"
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
    """Return the case of a built-in network. Its model is in float32, whatever the network's own type."""
    with stages("load"):
        path = onnx_weights.save(networks.model(network), scratch)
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


def file_case(definition: ModelFile, stages: Stages, with_reference: bool, scratch: Path) -> Case:
    """Return the case of a file in any format, with its model in `scratch`."""
    read = definition.read(stages)
    with stages("load"):
        definition = definition.changed(definition.file, read.shapes or definition.shapes, definition.inputs)
        model, given = read.model, onnx_inputs.given_arrays(definition.inputs)
        given = {**read.initial, **given, **read.numbered} if given else given
        shapes = onnx_inputs.resolve(model.graph, definition, given)
        ranges = onnx_inputs.fix_shapes(model.graph, definition, given)
        inputs = onnx_inputs.arrays(model.graph, shapes, given)
        path = onnx_weights.save(model := onnx_file.complete(model, definition.file), scratch)
        original = None if read.original is None else scratch / f"original{definition.suffix}"
        if original and read.original:
            original.write_bytes(read.original)

    def case(*warnings: str) -> Case:
        made = replace(Case.on([*inputs.values()], path), ranges=ranges, warnings=read.warnings + warnings)
        return replace(
            made, original=original, untranslated=read.untranslated, only_onnxruntime=read.only_onnxruntime
        )

    if not with_reference:
        return case()

    def outputs() -> tuple[str, list[Array]]:
        if read.outputs:
            return read.source, read.outputs([*inputs.values()])
        return _onnx_outputs(model, path, inputs)

    with stages("reference"):
        try:
            source, expected = outputs()
        except onnx_runtime.CannotLoad as refusal:
            return case(f"it is unverified because {refusal}")
        if tensors.has_nan(expected):  # Many models give NaN on negative numbers.
            inputs |= {name: tensors.without_sign(inputs[name]) for name in inputs if name not in given}
            source, expected = outputs()
        if onnx_file.draws_numbers(model.graph) and (source == BY_DEFINITION or _varies(path, inputs)):
            return case(RANDOM)
    outer = {array.dtype.name for array in (*inputs.values(), *expected)}
    allowed = tolerance.for_user_code(outer if read.outputs else onnx_file.dtypes(model.graph))
    return case().expecting(expected, Reference(source, allowed, is_network=True))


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
    return bool(randomness.varying_outputs(lambda _: session.run(None, dict(inputs)), ()))


def opaque_case(
    args: Sequence[Tensor], reference: UserFunction | None, in_place: tuple[int, ...], code: UserCode
) -> Case:
    """Return the case of a function without code. Its outputs are what its reference does not take."""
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
