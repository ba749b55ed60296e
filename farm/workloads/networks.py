"""The built-in image networks, as ONNX models with seeded weights and batch norm."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from farm.core.errors import InputError, suggestion
from farm.core.runs.workload import Network, Tensor
from farm.workloads.tensors import Array, random_array, require_memory

DTYPES = ("float32", "float16")
INPUT = "image"
CLASSES = 1000
SMALLEST_IMAGE = 32
# Residual branches are damped, as training leaves them, so that depth does not overflow float16.
_BRANCH_GAIN = 0.25


@dataclass(frozen=True)
class _Value:
    name: str
    channels: int
    size: int
    """Height and width."""


class _Layers:
    """Appends layers to a graph, with weights that keep activations near unit size."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        self._generator = np.random.default_rng(0)

    def node(self, op: str, inputs: Sequence[str], **attributes: Any) -> str:
        name = f"{op.lower()}_{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def conv(
        self, x: _Value, channels: int, kernel: int, stride: int = 1, groups: int = 1, gain: float = 1
    ) -> _Value:
        """A convolution and its batch norm."""
        depth = x.channels // groups
        weights = self._uniform((channels, depth, kernel, kernel), math.sqrt(6 / (depth * kernel**2)))
        window = {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [kernel // 2] * 4}
        name = self.node("Conv", [x.name, weights], group=groups, **window)
        scale = self._uniform((channels,), 0.2 * gain, centre=gain)
        shift, mean = self._uniform((channels,), 0.1), self._uniform((channels,), 0.1)
        variance = self._uniform((channels,), 0.2, centre=1)
        name = self.node("BatchNormalization", [name, scale, shift, mean, variance])
        return _Value(name, channels, -(-x.size // stride))

    def relu(self, x: _Value) -> _Value:
        return replace(x, name=self.node("Relu", [x.name]))

    def relu6(self, x: _Value) -> _Value:
        limits = [self._constant(np.array(limit, np.float32)) for limit in (0, 6)]
        return replace(x, name=self.node("Clip", [x.name, *limits]))

    def add(self, x: _Value, y: _Value) -> _Value:
        return replace(x, name=self.node("Add", [x.name, y.name]))

    def max_pool(self, x: _Value, kernel: int, pad: int) -> _Value:
        name = self.node("MaxPool", [x.name], kernel_shape=[kernel] * 2, strides=[2, 2], pads=[pad] * 4)
        return _Value(name, x.channels, (x.size + 2 * pad - kernel) // 2 + 1)

    def average(self, x: _Value) -> _Value:
        return _Value(self.node("GlobalAveragePool", [x.name]), x.channels, 1)

    def dense(self, x: _Value, units: int) -> _Value:
        depth = x.channels * x.size**2
        require_memory([Tensor((units, depth))])
        weights, bias = self._uniform((units, depth), math.sqrt(6 / depth)), self._uniform((units,), 0.1)
        return _Value(self.node("Gemm", [self.node("Flatten", [x.name]), weights, bias], transB=1), units, 1)

    def _uniform(self, shape: tuple[int, ...], reach: float, centre: float = 0) -> str:
        values = random_array(Tensor(shape), self._generator)
        values *= reach
        values += centre
        return self._constant(values)

    def _constant(self, values: Array) -> str:
        name = f"weight_{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(values, name))
        return name


def _resnet(net: _Layers, x: _Value, depths: Sequence[int], bottleneck: bool) -> _Value:
    x = net.max_pool(net.relu(net.conv(x, 64, 7, stride=2)), 3, pad=1)
    for stage, depth in enumerate(depths):
        width = 64 << stage
        for block in range(depth):
            stride = 2 if stage and not block else 1
            if bottleneck:
                y = net.relu(net.conv(net.relu(net.conv(x, width, 1)), width, 3, stride))
                y = net.conv(y, 4 * width, 1, gain=_BRANCH_GAIN)
            else:
                y = net.conv(net.relu(net.conv(x, width, 3, stride)), width, 3, gain=_BRANCH_GAIN)
            if y.channels != x.channels:
                x = net.conv(x, y.channels, 1, stride, gain=math.sqrt(0.5))
            x = net.relu(net.add(y, x))
    return net.dense(net.average(x), CLASSES)


def _vgg16(net: _Layers, x: _Value) -> _Value:
    for channels, depth in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(depth):
            x = net.relu(net.conv(x, channels, 3))
        x = net.max_pool(x, 2, pad=0)
    for _ in range(2):
        x = net.relu(net.dense(x, 4096))
    return net.dense(x, CLASSES)


def _mobilenet_v2(net: _Layers, x: _Value) -> _Value:
    x = net.relu6(net.conv(x, 32, 3, stride=2))
    stages = ((16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1))
    for stage, (channels, depth, stride) in enumerate(stages):
        for block in range(depth):
            y = net.relu6(net.conv(x, 6 * x.channels, 1)) if stage else x
            y = net.relu6(net.conv(y, y.channels, 3, 1 if block else stride, groups=y.channels))
            y = net.conv(y, channels, 1, gain=_BRANCH_GAIN if block else math.sqrt(0.5))
            x = net.add(y, x) if block else y
    return net.dense(net.average(net.relu6(net.conv(x, 1280, 1))), CLASSES)


_NETWORKS: dict[str, Callable[[_Layers, _Value], _Value]] = {
    "resnet18": partial(_resnet, depths=(2, 2, 2, 2), bottleneck=False),
    "resnet50": partial(_resnet, depths=(3, 4, 6, 3), bottleneck=True),
    "resnet101": partial(_resnet, depths=(3, 4, 23, 3), bottleneck=True),
    "vgg16": _vgg16,
    "mobilenet_v2": _mobilenet_v2,
}


def check(network: Network) -> None:
    if network.model not in _NETWORKS:
        raise InputError(f'unknown model "{network.model}"; {suggestion(network.model, _NETWORKS)}')
    if network.dtype not in DTYPES:
        raise InputError(
            f'{network.model} has no dtype "{network.dtype}"; {suggestion(network.dtype, DTYPES)}'
        )
    if network.image_size < SMALLEST_IMAGE:
        raise InputError(f"{network.model} needs an image_size of at least {SMALLEST_IMAGE}")


def image(network: Network) -> Tensor:
    return Tensor((network.batch, 3, network.image_size, network.image_size), network.dtype)


def model(network: Network) -> onnx.ModelProto:
    """Always in float32, which is what the reference runs in."""
    require_memory([Tensor((network.batch, 64, network.image_size, network.image_size))])
    result = onnx.ModelProto(ir_version=8, opset_import=[helper.make_opsetid("", 17)])
    graph = result.graph
    graph.name = network.model
    scores = _NETWORKS[network.model](_Layers(graph), _Value(INPUT, 3, network.image_size))
    graph.input.append(helper.make_tensor_value_info(INPUT, onnx.TensorProto.FLOAT, image(network).shape))
    graph.output.append(
        helper.make_tensor_value_info(scores.name, onnx.TensorProto.FLOAT, [network.batch, CLASSES])
    )
    return result


def to_float16(model: onnx.ModelProto) -> None:
    """Narrow one of these networks in place, after its batch norms were folded in float32."""
    graph = model.graph
    for tensor in graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            tensor.CopyFrom(
                numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), tensor.name)
            )
    del graph.value_info[:]
    for value in (*graph.input, *graph.output):
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
