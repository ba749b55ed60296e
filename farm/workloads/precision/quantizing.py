"""Makes a float model an int8 one, with onnxruntime's quantiser."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import onnx

from farm.core.errors import Unsupported
from farm.workloads import onnx_runtime
from farm.workloads.tensors import Array

_OPSET_WITH_CHANNELS = 13
_WITH_WEIGHTS = ("Conv", "MatMul", "Gemm")
_IN_FLOATS = ("MatMul", "Gemm")
"""What follows these, such as a softmax or a norm, wants their results unrounded."""
_BETWEEN_CONVOLUTIONS = ("Add", "Relu", "Clip", "MaxPool", "AveragePool", "GlobalAveragePool", "Concat")


class _Samples:
    def __init__(self, feeds: Iterable[Mapping[str, Array]]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> Mapping[str, Array] | None:
        return next(self._feeds, None)


def prepared(path: Path) -> Path:
    """With batch norms folded into the weights, a name for every node, and a new enough opset."""
    model = onnx_runtime.folded(path) or onnx.load(path)
    if next(used.version for used in model.opset_import if not used.domain) < _OPSET_WITH_CHANNELS:
        try:
            model = onnx.version_converter.convert_version(model, _OPSET_WITH_CHANNELS)
        except RuntimeError as error:
            raise Unsupported(
                f"int8 needs opset {_OPSET_WITH_CHANNELS}, which it cannot be given: {error}"
            ) from None
    names = set()
    for number, node in enumerate(model.graph.node):
        node.name = node.name if node.name and node.name not in names else f"{node.op_type}_{number}"
        names.add(node.name)
    # Up to version 3, weights had to be listed as inputs too.
    weights = {tensor.name for tensor in model.graph.initializer}
    for value in [value for value in model.graph.input if value.name in weights]:
        model.graph.input.remove(value)
    model.ir_version = max(model.ir_version, onnx.IR_VERSION_2020_5_8)
    (folder := path.parent / "float").mkdir()
    return onnx_runtime.save(model, folder)


def quantized(path: Path, samples: Sequence[Sequence[Array]]) -> Path:
    """Of a `prepared` model. Weights have a scale for each channel.

    Any other tensor has one for the mean of its samples' ranges, so that a rare outlier is clipped.
    """
    quantization = onnx_runtime.imported("onnxruntime.quantization")
    graph = onnx.load(path, load_external_data=False).graph
    if not (nodes := list(_chosen(graph))):
        raise Unsupported("it has no convolution or matrix product with float32 weights to quantise")
    names = [value.name for value in graph.input]
    (folder := path.parent.with_name("int8")).mkdir()
    logging.disable(logging.WARNING)  # It advises preparing the model.
    try:
        quantization.quantize_static(
            path,
            folder / "model.onnx",
            _Samples(dict(zip(names, sample, strict=True)) for sample in samples),
            op_types_to_quantize=[*_WITH_WEIGHTS, *_BETWEEN_CONVOLUTIONS],
            nodes_to_quantize=nodes,
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            use_external_data_format=True,
            extra_options={"OpTypesToExcludeOutputQuantization": _IN_FLOATS, "CalibMovingAverage": True},
        )
    except Exception as error:  # It raises all sorts.
        raise Unsupported(f"onnxruntime cannot quantise it: {' '.join(str(error).split())[:600]}") from None
    finally:
        logging.disable(logging.NOTSET)
    _spare_other_readers(folder / "model.onnx", set(nodes))
    return folder / "model.onnx"


def _spare_other_readers(path: Path, chosen: Collection[str]) -> None:
    """The quantiser rounds a tensor for all who read it. Of one made in floats, only the chosen need that."""
    model = onnx.load(path, load_external_data=False)
    makers = {name: node for node in model.graph.node for name in node.output}
    for node in model.graph.node:
        for place, name in enumerate(() if node.name in chosen else node.input):
            if name in makers and makers[name].op_type == "DequantizeLinear":
                quantize = makers.get(makers[name].input[0])
                maker = quantize and makers.get(quantize.input[0])
                if quantize and not (maker and maker.name in chosen and maker.op_type not in _IN_FLOATS):
                    node.input[place] = quantize.input[0]
    path.write_bytes(model.SerializeToString())


def _chosen(graph: onnx.GraphProto) -> Iterator[str]:
    """The products with weights, and the nodes that let a tensor stay in 8 bits from one convolution on."""
    weights = {tensor.name: tensor.data_type for tensor in graph.initializer}
    narrow = {node.input[0] for node in graph.node if node.op_type == "Conv"}
    for node in graph.node:
        operands = node.input[:1] if node.op_type == "Clip" else node.input
        if node.op_type in _WITH_WEIGHTS and weights.get(node.input[1]) == onnx.TensorProto.FLOAT:
            narrow.update(node.output if node.op_type == "Conv" else ())
            yield node.name
        elif node.op_type in _BETWEEN_CONVOLUTIONS and narrow.issuperset(operands):
            narrow.update(node.output)
            yield node.name
