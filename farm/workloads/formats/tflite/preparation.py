"""Edits a TFLite model so that its first graph is a function of its inputs alone.

The translation, the reference and the `litert` engine all take the result, so they compute the same. A file
that needs no edit stays as it is.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from farm.core.errors import InputError, suggestion
from farm.workloads.formats.tflite import file
from farm.workloads.formats.tflite.file import numbers, text
from farm.workloads.tensors import Array

DETECTION = "TFLite_Detection_PostProcess"
_ALIGNMENT = 16
_USUAL_SIGNATURE = "serving_default"
_ON_VARIABLES = {"VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE"}
_SIZED_BY_DATA = {"WHERE", "UNIQUE", "WHILE", "IF"}
_SIZED_BY_INTEGERS = {
    *("RESHAPE", "EXPAND_DIMS", "SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V", "TILE", "BROADCAST_TO", "FILL"),
    *("RANGE", "PAD", "PADV2", "MIRROR_PAD", "SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND", "TRANSPOSE_CONV"),
    *("CONV_3D_TRANSPOSE", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "TOPK_V2", "ONE_HOT", "SCATTER_ND"),
    *("SPARSE_TO_DENSE", "SEGMENT_SUM", "NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5"),
    *(f"UNSORTED_SEGMENT_{name}" for name in ("MAX", "MIN", "PROD", "SUM")),
}


class _AligningBuilder(flatbuffers.Builder):  # type: ignore[misc]
    """LiteRT would copy weights that are not aligned as a converter aligns them."""

    def CreateNumpyVector(self, x: Array) -> int:
        self.Prep(_ALIGNMENT, x.nbytes)
        return int(super().CreateNumpyVector(x))


@dataclass
class Prepared:
    model: Any
    """The `ModelT`."""
    unedited: bytes | None
    """The file's bytes, for as long as they are the model's."""
    warnings: list[str] = field(default_factory=list)
    initial: dict[str, Array] = field(default_factory=dict)
    """What each input that carries state starts from."""

    def content(self) -> bytes:
        if self.unedited is not None:
            return self.unedited
        builder = _AligningBuilder()
        builder.Finish(self.model.Pack(builder), file.IDENTIFIER)
        return bytes(builder.Output())

    def tensor(self, graph: Any, like: Any, name: str = "", values: Array | None = None) -> int:
        """Add a tensor of the shape, type and scales of another, and return its number."""
        self.model.buffers.append(schema.BufferT(None if values is None else values.ravel().view(np.uint8)))
        added = schema.TensorT(like.shape, like.type, len(self.model.buffers) - 1, name.encode())
        added.quantization, added.shapeSignature = like.quantization, like.shapeSignature
        graph.tensors.append(added)
        return len(graph.tensors) - 1

    def constant(self, graph: Any, values: Array, quantization: Any = None) -> int:
        like = schema.TensorT(list(values.shape), getattr(schema.TensorType, values.dtype.name.upper()))
        like.quantization = quantization
        return self.tensor(graph, like, values=values)

    def operator(self, kind: str, inputs: Sequence[int], output: int) -> Any:
        self.unedited, code = None, getattr(schema.BuiltinOperator, kind)
        self.model.operatorCodes.append(schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code))
        return schema.OperatorT(len(self.model.operatorCodes) - 1, list(inputs), [output])


def prepare(path: Path, signature: str) -> Prepared:
    prepared = Prepared(*file.parse(path))
    _choose_signature(prepared, path, signature)
    _expose_variables(prepared)
    for graph in prepared.model.subgraphs:
        _reset_layers(prepared, graph)
        _clear_unused_detections(prepared, graph)
        _mend_bias_axes(prepared, graph)
    _copy_late_sized_outputs(prepared)
    prepared.warnings = list(dict.fromkeys(prepared.warnings))
    return prepared


def _choose_signature(prepared: Prepared, path: Path, wanted: str) -> None:
    known = {text(each.signatureKey): each for each in prepared.model.signatureDefs or ()}
    if wanted and wanted not in known:
        hint = suggestion(wanted, known) if known else "it names none"
        raise InputError(f'{path.name} has no signature "{wanted}"; {hint}')
    if not known:
        return
    name = wanted or min(known, key=lambda key: (key != _USUAL_SIGNATURE, known[key].subgraphIndex))
    if len(known) > 1 and not wanted:
        others = ", ".join(f'"{key}"' for key in known if key != name)
        prepared.warnings.append(f'this is its signature "{name}"; the key `signature` chooses {others}')
    if len(known) > 1 or known[name].subgraphIndex:
        _keep_from(prepared, known[name].subgraphIndex)
        prepared.model.signatureDefs, known[name].subgraphIndex = [known[name]], 0


def _keep_from(prepared: Prepared, first: int) -> None:
    """Make this graph the first, and drop those that it does not call."""
    graphs, kept = prepared.model.subgraphs, [first]

    def renumbered(number: int) -> int:
        if number not in kept:
            kept.append(number)
        return kept.index(number)

    for number in kept:
        for options, name in _calls(graphs[number]):
            old = getattr(options, name)
            setattr(options, name, list(map(renumbered, old)) if np.ndim(old) else renumbered(old))
    prepared.model.subgraphs, prepared.unedited = [graphs[number] for number in kept], None


def _calls(graph: Any) -> Iterator[tuple[Any, str]]:
    """Yield each field of an operator's options that names other graphs."""
    for operator in graph.operators:
        for options in filter(None, (operator.builtinOptions, operator.builtinOptions2)):
            yield from ((options, name) for name in vars(options) if "subgraphind" in name.lower())


def _expose_variables(prepared: Prepared) -> None:
    """Make each resource variable that a call hands to the next an input, and its new value an output."""
    model, graph = prepared.model, prepared.model.subgraphs[0]
    kinds = [file.kind_of(model, operator) for operator in graph.operators]
    once = [each for each, kind in zip(graph.operators, kinds, strict=True) if kind == "CALL_ONCE"]
    setups = [model.subgraphs[each.builtinOptions.initSubgraphIndex] for each in once]
    handles = _handles(model, graph)
    passes_them_on = any(
        kind not in _ON_VARIABLES and handles.keys() & set(operator.inputs)
        for operator, kind in zip(graph.operators, kinds, strict=True)
    )
    only_assign = all(file.kind_of(model, each) in _ON_VARIABLES for one in setups for each in one.operators)
    if not handles or passes_them_on or not only_assign:
        return
    initial = {name: one.tensors[value] for one in setups for name, value in _assignments(model, one)}
    changing = {name for name, _ in _assignments(model, graph)}
    current: dict[str, int] = {}
    carried, operators = [], []
    for operator, kind in zip(graph.operators, kinds, strict=True):
        if kind == "ASSIGN_VARIABLE":
            current[handles[operator.inputs[0]]] = operator.inputs[1]
        elif kind == "READ_VARIABLE":
            name, (result,) = handles[operator.inputs[0]], operator.outputs
            values = file.constant_of(model, initial[name]) if name in initial else None
            if name in current:
                operators.append(_copy(prepared, graph, current[name], result))
            elif name not in changing and values is not None:
                graph.tensors[result].buffer = initial[name].buffer
            else:
                carried.append(name)
                graph.tensors[result].name = name.encode()
                _declare(model, "inputs", result)
                prepared.initial |= {} if values is None else {name: values}
            current.setdefault(name, result)
        elif kind not in ("VAR_HANDLE", "CALL_ONCE"):
            operators.append(operator)
    for name in carried:
        result = prepared.tensor(graph, graph.tensors[current[name]], f"{name}_next")
        operators.append(_copy(prepared, graph, current[name], result))
        _declare(model, "outputs", result)
    for number in handles:
        graph.tensors[number].type = schema.TensorType.INT32
    graph.operators = operators
    _keep_from(prepared, 0)
    if carried:
        prepared.warnings.append(
            f"its state is its last {len(carried)} inputs and outputs: give each call the NAME_next outputs "
            "of the call before"
        )


def _handles(model: Any, graph: Any) -> dict[int, str]:
    """Return the name of the variable that each handle stands for."""
    found = (each for each in graph.operators if file.kind_of(model, each) == "VAR_HANDLE")
    return {
        each.outputs[0]: text(each.builtinOptions.container) + text(each.builtinOptions.sharedName)
        for each in found
    }


def _assignments(model: Any, graph: Any) -> list[tuple[str, int]]:
    handles = _handles(model, graph)
    found = (each for each in graph.operators if file.kind_of(model, each) == "ASSIGN_VARIABLE")
    return [(handles[each.inputs[0]], each.inputs[1]) for each in found]


def _copy(prepared: Prepared, graph: Any, source: int, result: int) -> Any:
    shape = prepared.constant(graph, np.array([-1, *numbers(graph.tensors[result].shape)[1:]], np.int32))
    if not numbers(graph.tensors[result].shape):
        copy = prepared.operator("RESHAPE", [source], result)
        copy.builtinOptionsType = schema.BuiltinOptions.ReshapeOptions
        copy.builtinOptions = schema.ReshapeOptionsT([])
        return copy
    return prepared.operator("RESHAPE", [source, shape], result)


def _declare(model: Any, side: str, number: int) -> None:
    """Add a tensor to the first graph's inputs or outputs."""
    graph = model.subgraphs[0]
    getattr(graph, side).append(number)
    for signature in model.signatureDefs or ():
        added = schema.TensorMapT(graph.tensors[number].name, number)
        setattr(signature, side, [*(getattr(signature, side) or ()), added])


def _reset_layers(prepared: Prepared, graph: Any) -> None:
    """Recurrent layers change their state in place, so each call first fills it with zeros."""
    resets = []
    for number, tensor in enumerate(list(graph.tensors)):
        if tensor.isVariable:
            zero = numbers(tensor.quantization and tensor.quantization.zeroPoint) or [0]
            shape = prepared.constant(graph, np.array(numbers(tensor.shape), np.int32))
            value = prepared.constant(graph, np.array(zero[0], file.dtype_of(tensor)), tensor.quantization)
            resets.append(prepared.operator("FILL", [shape, value], number))
            prepared.warnings.append("its recurrent layers start from zero in each call")
    graph.operators = resets + graph.operators


def _clear_unused_detections(prepared: Prepared, graph: Any) -> None:
    """LiteRT's fast suppression leaves whatever was in memory in the rows past its count."""
    operators = []
    for operator in graph.operators:
        operators.append(operator)
        if file.kind_of(prepared.model, operator) != DETECTION:
            continue
        options = file.custom_options(operator)
        if options.get("use_regular_nms"):
            continue
        each_box = options["max_classes_per_detection"]
        box, place = np.divmod(np.arange(options["max_detections"] * each_box), each_box)
        needed = np.where(place < options["num_classes"], box, len(box)).astype(np.float32)
        zero = prepared.constant(graph, np.zeros((), np.float32))
        for output, shape in enumerate(([1, len(box), 1], [1, len(box)], [1, len(box)])):
            result = operator.outputs[output]
            operator.outputs[output] = written = prepared.tensor(graph, graph.tensors[result])
            is_used = prepared.tensor(graph, schema.TensorT(shape, schema.TensorType.BOOL))
            rows = prepared.constant(graph, needed.reshape(shape))
            operators.append(prepared.operator("LESS", [rows, operator.outputs[3]], is_used))
            operators.append(prepared.operator("SELECT_V2", [is_used, written, zero], result))
    graph.operators = operators


def _copy_late_sized_outputs(prepared: Prepared) -> None:
    """LiteRT's C API cannot give out a tensor whose operator sizes it while it runs, but it can a copy."""
    model, graph = prepared.model, prepared.model.subgraphs[0]
    varying = {*graph.inputs, *(number for operator in graph.operators for number in operator.outputs)}
    integers = {n for n in varying if file.type_name(graph.tensors[n]) in ("int32", "int64")}
    operators = []
    for operator in graph.operators:
        operators.append(operator)
        kind = file.kind_of(model, operator)
        is_late = kind in _SIZED_BY_INTEGERS and (
            kind.endswith("SEGMENT_SUM") or integers & {*operator.inputs}
        )
        for place, result in enumerate(operator.outputs):
            if result in graph.outputs and (is_late or kind in _SIZED_BY_DATA):
                operator.outputs[place] = prepared.tensor(graph, graph.tensors[result])
                operators.append(prepared.operator("CAST", [operator.outputs[place]], result))
    graph.operators = operators


def _mend_bias_axes(prepared: Prepared, graph: Any) -> None:
    """Converters of 2019 gave a depthwise layer's bias the axis of its weights."""
    for tensor in graph.tensors:
        if tensor.quantization and tensor.quantization.quantizedDimension and len(numbers(tensor.shape)) == 1:
            tensor.quantization.quantizedDimension, prepared.unedited = 0, None
            prepared.warnings.append(
                "LiteRT refuses the file as it is, since a vector's scales name an axis that it lacks; "
                "a corrected copy was run"
            )
