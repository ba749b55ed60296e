"""A Relax convolution with known weights, as plain numbers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm import ir, relax, te, tirx

from farm.compiler import rewrite
from farm.compiler.inspection import open_tensor_of, operator_name
from farm.workloads.tensors import Array

Cast = Callable[[Any, str], Any]
"""From a value as it is stored to the type of the sums."""


def _cast(value: Any, dtype: str) -> Any:
    return value.astype(dtype)


@dataclass(frozen=True)
class Convolution:
    image: tuple[int, ...]
    """NHWC, like `result`."""
    result: tuple[int, ...]
    weights: Array
    """OIHW."""
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    """Top, left, bottom, right."""
    dilation: tuple[int, ...]
    groups: int
    dtype: str
    """Of the sums and the result."""

    def padded(
        self, image: te.Tensor, item: Any, row: Any, column: Any, channel: Any, cast: Cast = _cast
    ) -> Any:
        """An element of the image as if it had its padding, and zeros beyond that."""
        row, column = row - self.padding[0], column - self.padding[1]
        inside = tirx.all(row >= 0, row < self.image[1], column >= 0, column < self.image[2])
        value = image(item, row, column, channel)
        return cast(tirx.if_then_else(inside, value, tirx.const(0, image.dtype)), self.dtype)


def convolution_of(builder: relax.BlockBuilder, call: ir.Call, layout: str) -> Convolution | None:
    if operator_name(call) != "relax.nn.conv2d":
        return None
    attrs = call.attrs
    image, result = open_tensor_of(call.args[0].ty), open_tensor_of(call.ty)
    weights = rewrite.constant(builder, call.args[1])
    if image is None or result is None or weights is None or sorted(attrs.kernel_layout) != sorted("OIHW"):
        return None
    if (attrs.data_layout, attrs.out_layout) != (layout, layout):
        return None
    order = [layout.index(axis) for axis in "NHWC"]
    return Convolution(
        tuple(image.shape[axis] for axis in order),
        tuple(result.shape[axis] for axis in order),
        weights.transpose([attrs.kernel_layout.index(axis) for axis in "OIHW"]),
        tuple(map(int, attrs.strides)),
        tuple(map(int, attrs.padding)),
        tuple(map(int, attrs.dilation)),
        int(attrs.groups),
        result.dtype,
    )


def depthwise(
    builder: relax.BlockBuilder, image: relax.Expr, conv: Convolution, cast: Cast = _cast
) -> relax.Expr:
    """With channels last."""

    def compute(pixels: te.Tensor, w: te.Tensor) -> te.Tensor:
        at = [te.reduce_axis((0, extent), name) for extent, name in zip(w.shape, ("ky", "kx"), strict=False)]

        def element(item: Any, row: Any, column: Any, channel: Any) -> Any:
            y, x = [
                corner * conv.stride[axis] + at[axis] * conv.dilation[axis]
                for axis, corner in enumerate((row, column))
            ]
            return te.sum(
                conv.padded(pixels, item, y, x, channel, cast) * w(*at, channel).astype(conv.dtype), at
            )

        return te.compute(conv.result, element, "result")

    weights = rewrite.as_constant(conv.weights[:, 0].transpose(1, 2, 0))
    return rewrite.kernel(builder, "depthwise_conv2d", compute, image, weights)
