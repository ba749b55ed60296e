"""Evens out the channels of the tensors that int8 rounds, without changing what the float model computes.

All of a tensor's channels share one scale, so a few large ones leave the others hardly any steps. Each
channel is therefore divided by a factor of its own. The layers on either side take the factors into their
weights, and a side that computes in floats gets a multiplication.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx

from farm.workloads import onnx_file
from farm.workloads.precision.calibration import Range, range_of
from farm.workloads.precision.editing import Writer
from farm.workloads.tensors import Array

_LEAST_FACTOR = 1 / 32
"""A channel that was nearly silent during calibration may not be on other inputs."""
_LEAST_GAIN = 1.5
"""A multiplication takes time, so the rounding error must shrink by this factor."""

Weights = Mapping[str, onnx.TensorProto]


def channels(graph: onnx.GraphProto, weights: Weights) -> dict[str, int | None]:
    """Return the tensors that may be equalised, each with its last axis's size, or None for a picture's."""
    found: dict[str, int | None] = {}
    for node in (node for node in graph.node if _takes_factors(node, weights)):
        is_convolution = node.op_type == "Conv"
        size = None if is_convolution else weights[node.input[1]].dims[_is_transposed(node)]
        found.setdefault(node.input[0], size)
        found |= {node.output[0]: None} if is_convolution else {}
    return found


class Equalizer:
    def __init__(self, model: onnx.ModelProto, chosen: Collection[str], ends: Mapping[str, Array]) -> None:
        """`chosen` names the nodes to quantise, and `ends` has the tensors that they round."""
        self._graph, self._writer, self._chosen, self._ends = model.graph, Writer(model), chosen, ends
        self._weights = {tensor.name: tensor for tensor in model.graph.initializer}
        self._channels = channels(model.graph, self._weights)
        self._makers = {name: node for node in model.graph.node for name in node.output}
        self._reads = Counter(onnx_file.reads(model.graph))
        self._readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in model.graph.node:
            for name in node.input:
                self._readers[name].append(node)
        self._before: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        self._after: dict[str, list[onnx.NodeProto]] = defaultdict(list)

    def equalize(self) -> dict[str, Range]:
        """Edit the model, and return the ranges of the tensors that are new or have changed."""
        ranges: dict[str, Range] = {}
        for name, ends in self._ends.items():
            ranges |= self._equalized(name, ends)
        nodes = [
            each
            for node in self._graph.node
            for each in (*self._before[node.name], node, *self._after[node.name])
        ]
        self._graph.ClearField("node")
        self._graph.node.extend(nodes)
        return ranges

    def _equalized(self, name: str, ends: Array) -> dict[str, Range]:
        readers, maker = self._readers[name], self._makers.get(name)
        narrow = [node for node in readers if node.name in self._chosen]
        if not all(self._reads_by_channel(node, name) for node in narrow):
            return {}
        source = None
        if maker is not None and maker.name in self._chosen:
            source = self._convolution_behind(maker)
            if source is None or 0 < len(narrow) < self._reads[name]:
                return {}
        is_free = source is not None and bool(narrow)
        factors, gain = self._factors(ends, narrow)
        if not gain > (1 if is_free else _LEAST_GAIN):
            return {}
        if source is not None:
            for place in range(1, len(list(filter(None, source.input)))):
                array = self._array(source, place)
                self._set(source, place, array / factors.reshape(-1, *[1] * (array.ndim - 1)))
        for node in narrow:
            self._set(node, 1, self._array(node, 1) * self._along_inputs(node, factors))
        if is_free:
            return {name: range_of(ends / factors)}
        layer = narrow[0] if source is None else source
        spatial = len(self._weights[layer.input[1]].dims) - 2
        shaped, even = factors.reshape(-1, *[1] * spatial), self._writer.name()
        if maker is not None and source is not None:
            maker.output[0] = even
            self._after[maker.name].append(self._product(even, shaped, name))
        else:
            self._before[layer.name].append(self._product(name, 1 / shaped, even))
            for node in narrow:
                node.input[0] = even
        return {even: range_of(ends / factors)}

    def _factors(self, ends: Array, readers: Sequence[onnx.NodeProto]) -> tuple[Array, float]:
        """Return each channel's factor, and by how much they shrink the rounding error."""
        sizes = np.abs(ends).max(axis=(0, 1)).astype(np.float64)
        if not sizes.any():
            return sizes, 0.0
        sizes = np.maximum(sizes / sizes.max(), _LEAST_FACTOR)
        weights = sum((self._weight_by_input(node) for node in readers), np.zeros(len(sizes)))
        weights = np.maximum(weights / weights.max(), _LEAST_FACTOR) if weights.any() else np.ones(len(sizes))
        if any(not self._is_depthwise(node) for node in readers):
            # The weights of one output then share a scale too, so the two sides split the unevenness.
            factors = np.sqrt(sizes / weights)
        else:
            factors, weights = sizes, 1 / sizes
        before, after = (np.ptp([0, *each]) for each in (range_of(ends), range_of(ends / factors)))
        gain = before * np.linalg.norm(weights) / (after * np.linalg.norm(weights * factors))
        return factors, float(gain)

    def _reads_by_channel(self, node: onnx.NodeProto, name: str) -> bool:
        """Say whether a node sums over the axis whose channels were measured."""
        is_picture = self._channels[name] is None
        return _takes_factors(node, self._weights) and (node.input[0], node.op_type == "Conv") == (
            name,
            is_picture,
        )

    def _convolution_behind(self, maker: onnx.NodeProto) -> onnx.NodeProto | None:
        """Return the convolution whose channels are the maker's. A positive factor passes through a Relu."""
        found: onnx.NodeProto | None = maker
        if maker.op_type == "Relu" and self._reads[maker.input[0]] == 1:
            found = self._makers.get(maker.input[0])
        if found is None or found.op_type != "Conv" or found.name not in self._chosen:
            return None
        is_picture = self._channels[maker.output[0]] is None
        return (
            found
            if is_picture and all(name in self._weights for name in filter(None, found.input[1:]))
            else None
        )

    def _is_depthwise(self, node: onnx.NodeProto) -> bool:
        return node.op_type == "Conv" and self._weights[node.input[1]].dims[1] == 1

    def _along_inputs(self, node: onnx.NodeProto, factors: Array) -> Array:
        """Return the factors in the shape that multiplies each weight by that of its input's channel."""
        shape = self._weights[node.input[1]].dims
        if node.op_type != "Conv":
            return factors if _is_transposed(node) else factors[:, np.newaxis]
        by_group = factors.reshape(-1, shape[1])
        return np.repeat(by_group, shape[0] // len(by_group), axis=0).reshape(
            *shape[:2], *[1] * len(shape[2:])
        )

    def _weight_by_input(self, node: onnx.NodeProto) -> Array:
        """Return the largest weight of each input channel, as a share of the largest of its output."""
        array = np.abs(self._array(node, 1))
        if node.op_type == "Conv":
            array = array.reshape(*array.shape[:2], -1).max(axis=2)
        elif not _is_transposed(node):
            array = array.T
        shares = array / np.maximum(array.max(axis=1, keepdims=True), np.finfo(np.float32).tiny)
        groups = next((each.i for each in node.attribute if each.name == "group"), 1)
        return np.asarray(
            np.sqrt(np.square(shares).reshape(groups, -1, shares.shape[1]).mean(axis=1)).ravel()
        )

    def _array(self, node: onnx.NodeProto, place: int) -> Array:
        return onnx.numpy_helper.to_array(self._weights[node.input[place]])

    def _set(self, node: onnx.NodeProto, place: int, array: Array) -> None:
        """Give the node a new weight, since another node may read the old one."""
        node.input[place] = self._writer.constant(array.astype(np.float32))
        self._weights[node.input[place]] = self._graph.initializer[-1]

    def _product(self, value: str, factors: Array, output: str) -> onnx.NodeProto:
        constant = self._writer.constant(factors.astype(np.float32))
        return onnx.helper.make_node("Mul", [value, constant], [output], self._writer.name())


def _takes_factors(node: onnx.NodeProto, weights: Weights) -> bool:
    if node.op_type not in ("Conv", "MatMul", "Gemm") or node.domain not in ("", "ai.onnx"):
        return False
    tensor = weights.get(node.input[1])
    if tensor is None or tensor.data_type != onnx.TensorProto.FLOAT or not all(tensor.dims):
        return False
    is_plain = len(tensor.dims) == 2 and not any(each.name == "transA" and each.i for each in node.attribute)
    return node.input[0] not in weights and (node.op_type == "Conv" or is_plain)


def _is_transposed(node: onnx.NodeProto) -> bool:
    return any(each.name == "transB" and each.i for each in node.attribute)
