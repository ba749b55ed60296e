"""Operators that combine the elements along some axes."""

from __future__ import annotations

import numpy as np

from farm.workloads.formats.tflite.graph import Value
from farm.workloads.formats.tflite.layer import Layer, Rule
from farm.workloads.formats.tflite.operators.arithmetic import tabulated

_LEAST_NORM = 1e-6


def _reduction(kind: str) -> Rule:
    def rule(layer: Layer) -> Value:
        x = layer.real()
        axes = sorted({axis % x.rank for axis in layer.numbers(1)} if x.rank else ())
        is_narrow = x.dtype.kind != "f" and x.dtype.itemsize < 4
        return (x.cast("int32") if is_narrow else x).reduce(kind, axes, layer.option("keepDims"))

    return rule


def _place_of(kind: str) -> Rule:
    return lambda layer: layer.raw().op(kind, axis=layer.numbers(1)[0], keepdims=0)


def _softmax(layer: Layer) -> Value:
    return tabulated(layer, (layer.real() * float(layer.option("beta"))).op("Softmax", axis=-1))


def _l2_normalization(layer: Layer) -> Value:
    x = layer.real()
    return x / (x * x).reduce("Sum", [-1], keep=True).op("Sqrt").op("Max", _LEAST_NORM)


def _local_response(layer: Layer) -> Value:
    size = 2 * layer.option("radius") + 1
    settings = {name: float(layer.option(name)) for name in ("alpha", "beta", "bias")}
    settings["alpha"] *= size  # ONNX takes the window's mean, and TFLite its sum.
    return layer.real().move(-1, 1).op("LRN", size=size, **settings).move(1, -1)


def _cumulative_sum(layer: Layer) -> Value:
    flags = {name: int(layer.option(name)) for name in ("exclusive", "reverse")}
    return layer.real().op("CumSum", np.asarray(layer.numbers(1)[0]), **flags)


RULES: dict[str, Rule] = {
    "ARG_MAX": _place_of("ArgMax"),
    "ARG_MIN": _place_of("ArgMin"),
    "CUMSUM": _cumulative_sum,
    "L2_NORMALIZATION": _l2_normalization,
    "LOCAL_RESPONSE_NORMALIZATION": _local_response,
    "LOG_SOFTMAX": lambda layer: tabulated(layer, layer.real().op("LogSoftmax", axis=-1)),
    "MEAN": _reduction("Mean"),
    "REDUCE_ALL": _reduction("Min"),
    "REDUCE_ANY": _reduction("Max"),
    "REDUCE_MAX": _reduction("Max"),
    "REDUCE_MIN": _reduction("Min"),
    "REDUCE_PROD": _reduction("Prod"),
    "SOFTMAX": _softmax,
    "SUM": _reduction("Sum"),
    "TOPK_V2": lambda layer: layer.raw().ops("TopK", layer.graph.vector(layer.sizes(1)), count=2),
}
