"""The window of a convolution or a pooling, with its padding made explicit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from farm.compiler.frontend.onnx_graph.values import Node, Value
from farm.compiler.sizes import larger


@dataclass(frozen=True)
class Window:
    """Along one axis."""

    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def outputs(self, length: int) -> int:
        return (length + self.before + self.after - self.span) // self.stride + 1

    def padded_by(self, total: int, larger_after: bool) -> Window:
        before = total // 2 if larger_after else total - total // 2
        return replace(self, before=before, after=total - before)


def as_given(node: Node, kernel: Sequence[int]) -> list[Window]:
    rank = len(kernel)
    strides, dilations = (node.get(name) or [1] * rank for name in ("strides", "dilations"))
    pads = node.get("pads") or [0] * 2 * rank
    return list(map(Window, kernel, strides, dilations, pads[:rank], pads[rank:]))


def over(node: Node, kernel: Sequence[int]) -> list[Window]:
    """With `auto_pad` worked out for the node's first input."""
    windows, automatic = as_given(node, kernel), node.get("auto_pad", "")
    if not automatic.startswith("SAME"):
        return windows
    return [
        each.padded_by(
            larger((length - 1) // each.stride * each.stride + each.span - length, 0), "UPPER" in automatic
        )
        for each, length in zip(windows, node.inputs[0].shape[2:], strict=True)
    ]


def padded(x: Value, windows: Sequence[Window], fill: float) -> tuple[Value, list[Window]]:
    """Return the image with its padding, and the windows without. TVM's operators take no open padding."""
    for axis, each in enumerate(windows, 2):
        x = x.pad(axis, each.before, each.after, fill)
    return x, [replace(each, before=0, after=0) for each in windows]


def attributes(windows: Sequence[Window]) -> dict[str, list[int]]:
    return {
        "kernel_shape": [each.taps for each in windows],
        "strides": [each.stride for each in windows],
        "dilations": [each.dilation for each in windows],
        "pads": [each.before for each in windows] + [each.after for each in windows],
    }
