"""Pooling. TVM's is right for plain windows, so ceilings, divisors and indices are worked out here."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from tvm import relax

from farm.compiler.frontend.onnx_graph.operators import windows
from farm.compiler.frontend.onnx_graph.operators.windows import Window
from farm.compiler.frontend.onnx_graph.values import Node, Refused, Rule, Value, integers
from farm.compiler.sizes import is_less, is_open
from farm.workloads.tensors import Array


def _windows(node: Node) -> tuple[list[Window], list[Window]]:
    """As they are padded, and with the further padding that `ceil_mode` amounts to."""
    given, whole = windows.over(node, node.get("kernel_shape")), []
    for each, length in zip(given, node.inputs[0].shape[2:], strict=True):
        reach = length + each.before + each.after - each.span
        last = -(-reach // each.stride) * each.stride
        grows = node.get("ceil_mode") and node.get("auto_pad", "NOTSET") != "VALID"
        more = (last - reach) * is_less(last, length + each.before) if grows else 0
        whole.append(replace(each, after=each.after + more))
    return given, whole


def _pooled(x: Value, kind: str, around: Sequence[Window], **options: bool) -> Value:
    if len(around) == 1:
        image = x.op("Unsqueeze", integers([2]))
        return _pooled(image, kind, [Window(1), *around], **options).op("Squeeze", integers([2]))
    if any(is_open(each.before, each.after) for each in around):
        lowest = -math.inf if x.is_float else int(np.iinfo(x.dtype).min)
        x, around = windows.padded(x, around, lowest if kind == "max" else 0)
    given = windows.attributes(around)
    settings = [given[name] for name in ("kernel_shape", "strides", "pads", "dilations")]
    return x.graph.emit(getattr(relax.op.nn, f"{kind}_pool{len(around)}d")(x.expr, *settings, **options))


def _places(window: Window, length: int) -> Array:
    """By output and tap."""
    starts = np.arange(window.outputs(length)) * window.stride - window.before
    return starts[:, None] + np.arange(window.taps) * window.dilation


def _average(node: Node) -> Value:
    x: Value = node.inputs[0]
    given, whole = _windows(node)
    if is_open(*x.shape[2:]):
        return _open_average(x, given, whole, bool(node.get("count_include_pad")))
    shares = []
    for each, reaching, length in zip(given, whole, x.shape[2:], strict=True):
        places = _places(reaching, length)
        low, high = (-each.before, length + each.after) if node.get("count_include_pad") else (0, length)
        shares.append(each.taps / ((places >= low) & (places < high)).sum(axis=1).clip(1))
    factors = functools.reduce(np.multiply.outer, shares).astype(x.dtype)
    return _pooled(x, "avg", whole, count_include_pad=True) * (None if (factors == 1).all() else factors)


def _open_average(x: Value, given: list[Window], whole: list[Window], counts_padding: bool) -> Value:
    """The same pooling of ones tells the share of each window that counts."""
    means, ones = _pooled(x, "avg", whole, count_include_pad=True), x.like(1).expand(1, 1, *x.shape[2:])
    if counts_padding:
        ones = windows.padded(ones, given, 1)[0]
        whole = [replace(b, before=0, after=b.after - a.after) for a, b in zip(given, whole, strict=True)]
    if not any(each.before or each.after for each in whole):
        return means
    return means / _pooled(ones, "avg", whole, count_include_pad=True).op("Max", 1e-6)


def _lp(node: Node) -> Value:
    x: Value = node.inputs[0]
    power = node.get("p", 2)
    powers = x.op("Abs").op("Pow", power)
    if node.operator == "GlobalLpPool":
        return powers.reduce("Sum", range(2, x.rank), keep=True).op("Pow", 1 / power)
    means = _pooled(powers, "avg", _windows(node)[1], count_include_pad=True)
    return (means * math.prod(node.get("kernel_shape"))).op("Pow", 1 / power)


def _max(node: Node) -> tuple[Value, ...]:
    x: Value = node.inputs[0]
    whole = _windows(node)[1]
    largest = _pooled(x, "max", whole)
    if not node.wants(1):
        return (largest,)
    planes, sizes = x.shape[0] * x.shape[1], x.shape[2:]
    # A tap in the padding stands for its nearest neighbour in the window.
    axes = []
    for each, length in zip(whole, sizes, strict=True):
        places = _places(each, length)
        inside = np.ma.masked_outside(places, 0, length - 1)
        axes.append(places.clip(inside.min(axis=1).data[:, None], inside.max(axis=1).data[:, None]).T)
    taps = np.stack([np.ravel_multi_index(np.ix_(*tap), sizes).ravel() for tap in itertools.product(*axes)])
    first = x.reshape(planes, -1).take(taps, 1).op("ArgMax", axis=1, keepdims=0)
    if node.get("storage_order"):
        taps = np.ravel_multi_index(np.unravel_index(taps, sizes), sizes, order="F")
    chosen = first.like(taps).op("GatherElements", first) + np.arange(planes)[:, None] * math.prod(sizes)
    return largest, chosen.reshape(*largest.shape)


def _roi_align(node: Node) -> None:
    if node.get("mode") == "max":
        raise Refused("TVM's max mode interpolates first, where ONNX's does not")


RULES: dict[str, Rule] = {
    "RoiAlign": _roi_align,
    "AveragePool": _average,
    "GlobalLpPool": _lp,
    "LpPool": _lp,
    "MaxPool": _max,
}
