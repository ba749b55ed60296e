"""Makes a case in which each layer of a quantised model takes the reference's own input to it.

In the whole model, one value that rounds the other way disturbs all later layers, and a fault can hide in
that noise. Apart, a right layer gives the reference's integers, except where a value lies between two.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx

from farm.core.errors import Unsupported
from farm.core.runs.artifact import Reference
from farm.core.runs.layers import ADDED
from farm.workloads import onnx_file, tensors, tolerance
from farm.workloads.case import Case
from farm.workloads.precision import cases, noise, translated_layers
from farm.workloads.precision.cutting import Cutter, declared, read_by
from farm.workloads.precision.editing import Writer, all_nodes, bodies
from farm.workloads.tensors import Array

_BY_RANGE = "DynamicQuantizeLinear"
_UNARY = ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")
_SCALE_OF_RESULT = {
    "QuantizeLinear": 1,
    "QLinearConcat": 0,
    **{f"QLinear{name}": 3 for name in _UNARY},
    **{f"QLinear{name}": 6 for name in ("Conv", "MatMul", "Add", "Mul")},
    **dict.fromkeys(("QGemm", "QLinearWhere"), 7),
}
"""These operators round their result, by the scale that is their input of this number."""
_AFTER_A_LAYER = ("Relu", "Clip", "Transpose", "Reshape", "Identity")
_DOUBT = 2.0**-11
"""A value that rounds the other way when its scale changes by this share lies between two integers."""
_DOUBT_IN_16_BITS = 2.0**-19


def marked(case: Case) -> Case:
    """Return the case with a reference that says whether it has layers to verify apart."""
    assert case.model is not None
    if case.reference is None or not case.reference.noise:
        return case
    graph = cases.graph_of(case.model)
    weights = {tensor.name for part in onnx_file.graphs(graph) for tensor in part.initializer}
    found = any(_ends_a_layer(node) and not weights.issuperset(node.input) for node in all_nodes(graph))
    return replace(case, reference=replace(case.reference, has_layers=found))


def apart(case: Case, skipped: int, most_bytes: int) -> Case:
    """Return the case of as many layers as fit, after the first `skipped`. It overwrites the case's model.

    An expected value that ends in one half stands for either of its neighbours.
    """
    assert case.model is not None
    cutter = Cutter(case.model, [*case.inputs.values()])
    if case.original and case.reference and not skipped:
        translated_layers.verify(cutter, case.original, case.reference.source)
    ends, labels = _layers(cutter, case.engine_rounds)
    found = cutter.values(list(dict.fromkeys([*(name for node in ends for name in node.output), *labels])))
    fed = {name: found[name] for node in ends for name in node.output}
    every = [name for name in labels if tensors.is_comparable(found[name])]
    fitting = np.searchsorted(
        np.cumsum([found[name].nbytes for name in every[skipped:]]), most_bytes, "right"
    )
    if not (names := every[skipped:][: max(1, int(fitting))]):
        raise Unsupported("each of its roundings lies inside a loop, or inside another operator")
    rounded = [place for place, name in enumerate(names) if name in fed]
    model = cutter.cut(fed, names)
    lower, upper = (cutter.run(_nudged(model, [found[n] for n in names], way), fed) for way in (-1, 1))
    _centre(model)
    expected = cutter.run(model, fed)
    for output, array in zip(model.graph.output, expected, strict=True):
        output.CopyFrom(declared(output.name, array))
    for place in rounded:
        expected[place] = (lower[place].astype(np.float32) + upper[place]) / 2
    case.model.write_bytes(model.SerializeToString())
    reference = Reference(
        "onnxruntime",
        tolerance.for_user_code(onnx_file.dtypes(model.graph)),
        labels=tuple(labels[name] for name in names),
        more=skipped + len(names) < len(every),
        has_layers=True,
        rounded=tuple(rounded),
    )
    return Case.on([*cutter.taken_by(model, fed).values()], case.model).expecting(expected, reference)


def _ends_a_layer(node: onnx.NodeProto) -> bool:
    place = _SCALE_OF_RESULT.get(node.op_type)
    return node.op_type == _BY_RANGE or (place is not None and any(node.input[place : place + 1]))


def _layers(cutter: Cutter, engine_rounds: bool) -> tuple[list[onnx.NodeProto], dict[str, str]]:
    """Return the nodes that end a layer, and what to call each tensor that can then be verified.

    Those are their results and the model's outputs, unless they follow a rounding that cannot be cut out.
    """
    graph = cutter.model.graph
    makers = {name: node for node in graph.node for name in node.output}
    outputs = {value.name for value in graph.output}
    varying, noisy = set(cutter.inputs), set[str]()
    coarse = noise.with_narrow_weights(graph) if engine_rounds else set()
    ends, labels = [], dict[str, str]()
    for node in graph.node:
        if varying.isdisjoint(read := read_by(node)):
            continue
        varying.update(node.output)
        is_end = _ends_a_layer(node)
        within = (inner for body in bodies(node) for inner in all_nodes(body))
        hides = not is_end and any(
            noise.rounds_to_integers(each) or not coarse.isdisjoint(each.output) for each in [node, *within]
        )
        if not hides and noisy.isdisjoint(read):
            shown = node.output[:1] if is_end else [name for name in node.output if name in outputs]
            labels |= dict.fromkeys(shown, _title(node, makers))
        elif not is_end:
            noisy.update(node.output)
        if is_end:
            ends.append(node)
    return ends, labels


def _title(node: onnx.NodeProto, makers: Mapping[str, onnx.NodeProto]) -> str:
    """Name a layer by the last of the model's own nodes in it that computes something."""
    passed = ("QuantizeLinear", _BY_RANGE, *_AFTER_A_LAYER)
    while (node.op_type in passed or node.name.startswith(ADDED)) and node.input[0] in makers:
        if makers[node.input[0]].op_type == "DequantizeLinear":
            break
        node = makers[node.input[0]]
    return f"the layer that ends at {onnx_file.title(node)}"


def _centre(model: onnx.ModelProto) -> None:
    """Show a result without a zero point that is computed, since that may itself round either way."""
    writer, graph = Writer(model), model.graph
    by_range = {node.output[0]: node for node in graph.node if node.op_type == _BY_RANGE}
    for output in graph.output:
        if node := by_range.get(output.name):
            wide = (writer.add(graph, "Cast", node.output[n], to=onnx.TensorProto.INT32) for n in (0, 2))
            output.name = writer.add(graph, "Sub", *wide)


def _nudged(model: onnx.ModelProto, like: Sequence[Array], way: int) -> onnx.ModelProto:
    """Return a model that rounds each output by a scale that is a little smaller or larger."""
    changed = onnx.ModelProto()
    changed.CopyFrom(model)
    writer, graph, nodes = Writer(changed), changed.graph, list(changed.graph.node)
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    shown = {output.name: (output, array) for output, array in zip(graph.output, like, strict=True)}
    del graph.node[:]
    for node in nodes:
        if not (_ends_a_layer(node) and node.output[0] in shown):
            graph.node.append(node)
            continue
        output, array = shown[node.output[0]]
        factor = np.asarray(1 + way * (_DOUBT if array.itemsize == 1 else _DOUBT_IN_16_BITS), np.float32)
        if node.op_type == _BY_RANGE:
            graph.node.append(node)
            steps = writer.add(graph, "Div", node.input[0], writer.add(graph, "Mul", node.output[1], factor))
            output.name = writer.add(graph, "Round", steps)
            continue
        scale = node.input[place := _SCALE_OF_RESULT[node.op_type]]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(types.get(scale, onnx.TensorProto.FLOAT))
        node.input[place] = writer.add(graph, "Mul", scale, factor.astype(dtype))
        graph.node.append(node)
    return changed
