"""Operators that only move elements, or tell their number. Quantised ones stay in their integers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from farm.workloads.formats.tflite.file import numbers
from farm.workloads.formats.tflite.graph import Size, Value, concat
from farm.workloads.formats.tflite.layer import Layer, Rule

END = int(np.iinfo(np.int64).max)


def _reshape(layer: Layer) -> Value:
    x, shape = layer.raw(), layer.optional(1)
    if shape and shape.value.rank == 1:
        if shape.value.known is None:
            return x.op("Reshape", shape.value.cast("int64"))
        return x.reshape(*layer.numbers(1))
    sizes = numbers(layer.option("newShape", None))
    return x.reshape(*([] if sizes == [0] else sizes))  # Old converters wrote a scalar's shape so.


def _squeeze(layer: Layer) -> Value:
    x = layer.raw()
    axes = {axis % x.rank for axis in numbers(layer.option("squeezeDims", None))}
    if not axes and None in x.sizes:
        return x.op("Squeeze")
    return x.squeeze(*(sorted(axes) or (axis for axis, size in enumerate(x.sizes) if size == 1)))


def _concatenation(layer: Layer) -> Value:
    return concat(list(map(layer.as_output, range(len(layer.inputs)))), layer.option("axis"))


def _pack(layer: Layer) -> Value:
    axis = layer.option("axis")
    return concat([layer.raw(place).unsqueeze(axis) for place in range(len(layer.inputs))], axis)


def _unpack(layer: Layer) -> list[Value]:
    return [layer.raw().take(place, layer.option("axis")) for place in range(len(layer.outputs))]


def _parts(x: Value, axis: int, sizes: Sequence[Size]) -> list[Value]:
    edges: Any = itertools.accumulate(sizes, initial=0)
    return [x.slice({axis: (start, end, 1)}) for start, end in itertools.pairwise(edges)]


def _split(layer: Layer) -> list[Value]:
    x, (axis,), count = layer.raw(1), layer.numbers(0), len(layer.outputs)
    return _parts(x, axis, [x.size(axis) // count] * count)


def _split_by_sizes(layer: Layer) -> list[Value]:
    x, sizes, (axis,) = layer.raw(), layer.sizes(1), layer.numbers(2)
    if -1 in sizes:
        sizes[sizes.index(-1)] = x.size(axis) - sum(size for size in sizes if size != -1)
    return _parts(x, axis, sizes)


def _slice(layer: Layer) -> Value:
    x = layer.raw()
    parts: dict[int, tuple[Size, Size, int]] = {}
    for axis, (start, size) in enumerate(zip(layer.sizes(1), layer.sizes(2), strict=True)):
        if isinstance(size, Value):
            parts[axis] = (start, (size + start).where(size > -1, END), 1)
        elif isinstance(start, Value) and size >= 0:  # So that the result's size is seen to be fixed.
            x = x.take(start + np.arange(size), axis)
        else:
            parts[axis] = (start, END if size < 0 else start + size, 1)
    return x.slice(parts)


def _strided_slice(layer: Layer) -> Value:
    x, starts, ends, steps = layer.raw(), layer.sizes(1), layer.sizes(2), layer.numbers(3)

    def has(mask: str, place: int) -> bool:
        return bool(layer.option(f"{mask}Mask") >> place & 1)

    named = sum(not has("ellipsis", n) and not has("newAxis", n) for n in range(len(steps)))
    parts: dict[int, tuple[Size, Size, int]] = {}
    dropped: dict[int, Size] = {}
    added: list[int] = []
    axis = 0
    for place, (start, end, step) in enumerate(zip(starts, ends, steps, strict=True)):
        if has("ellipsis", place):
            axis += x.rank - named
            continue
        if has("newAxis", place):
            added.append(axis - len(dropped) + len(added))
            continue
        first = (0 if step > 0 else -1) if has("begin", place) else start
        if has("shrinkAxis", place):
            dropped[axis] = first
        elif has("end", place):
            parts |= {} if (first, step) == (0, 1) else {axis: (first, END if step > 0 else -END, step)}
        else:
            parts[axis] = (first, start + end if layer.option("offset") else end, step)
        axis += 1
    x = x.slice(parts)
    for axis, index in reversed(dropped.items()):
        x = x.take(index.reshape() if isinstance(index, Value) else index, axis)
    return x.unsqueeze(*added)


def padded(x: Value, widths: Sequence[Size], fill: Value | int = 0) -> Value:
    """`widths` has what comes before and after each axis in turn."""
    if all(width == 0 for width in widths):
        return x
    return x.op("Pad", x.graph.vector([*widths[::2], *widths[1::2]]), fill)


def _zero(layer: Layer) -> int:
    scales = layer.outputs[0].scales
    return int(scales.zero) if scales else 0


def _pad(layer: Layer) -> Value:
    return padded(layer.raw(), layer.sizes(1), layer.raw(2).reshape() if layer.optional(2) else _zero(layer))


def _mirror_pad(layer: Layer) -> Value:
    x, widths = layer.raw(), layer.sizes(1)
    if layer.option("mode") == schema.MirrorPadMode.REFLECT:
        return x.op("Pad", x.graph.vector([*widths[::2], *widths[1::2]]), mode="reflect")
    for axis, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True)):
        head = [] if before == 0 else [x.slice({axis: (0, before, 1)}).slice({axis: (-1, -END, -1)})]
        tail = [] if after == 0 else [x.slice({axis: (-1, -1 - after, -1)})]
        x = concat([*head, x, *tail], axis)
    return x


def _reverse(layer: Layer) -> Value:
    return layer.raw().slice(dict.fromkeys(layer.numbers(1), (-1, -END, -1)))


def _depth_to_space(layer: Layer) -> Value:
    x, block = layer.raw(), layer.option("blockSize")
    items, height, width, channels = x.all_sizes()
    blocks = x.reshape(items, height, width, block, -1).permute(0, 1, 3, 2, 4)
    return blocks.reshape(items, height * block, width * block, channels // block**2)


def _space_to_depth(layer: Layer) -> Value:
    x, block = layer.raw(), layer.option("blockSize")
    items, height, width, channels = x.all_sizes()
    blocks = x.reshape(items, height // block, block, width // block, -1).permute(0, 1, 3, 2, 4)
    return blocks.reshape(items, height // block, width // block, channels * block**2)


def _space_to_batch(layer: Layer) -> Value:
    blocks = layer.numbers(1)
    x = padded(layer.raw(), [0, 0, *layer.sizes(2), 0, 0], _zero(layer))
    items, *area, channels = x.all_sizes()
    counts = [size // block for size, block in zip(area, blocks, strict=True)]
    split = x.reshape(items, *itertools.chain(*zip(counts, blocks, strict=True)), channels)
    last = split.rank - 1
    moved = split.permute(*range(2, last, 2), 0, *range(1, last, 2), last)
    return moved.reshape(items * math.prod(blocks), *counts, channels)


def _batch_to_space(layer: Layer) -> Value:
    x, blocks, crops = layer.raw(), layer.numbers(1), layer.sizes(2)
    (items, *counts, channels), rank = x.all_sizes(), len(blocks)
    split = x.reshape(*blocks, items // math.prod(blocks), *counts, channels)
    moved = split.permute(rank, *itertools.chain(*((rank + 1 + n, n) for n in range(rank))), split.rank - 1)
    area = [count * block for count, block in zip(counts, blocks, strict=True)]
    whole = moved.reshape(items // math.prod(blocks), *area, channels)
    return whole.slice({n + 1: (crops[2 * n], size - crops[2 * n + 1], 1) for n, size in enumerate(area)})


def _shape(layer: Layer) -> Value:
    x = layer.raw()
    return x.op("Shape") if None in x.sizes else x.graph.vector(x.all_sizes())


def _broadcast_args(layer: Layer) -> Value:
    pairs = itertools.zip_longest(layer.sizes(0)[::-1], layer.sizes(1)[::-1], fillvalue=1)
    first, second = map(layer.graph.vector, zip(*reversed(list(pairs)), strict=True))
    return second.where(first.op("Equal", 1), first)


def _fill(layer: Layer) -> Value:
    return layer.raw(1).reshape().op("Expand", layer.raw(0).cast("int64"))


def _range(layer: Layer) -> Value:
    start, end, step = (layer.raw(place).reshape() for place in range(3))
    return start.op("Range", end, step)


RULES: dict[str, Rule] = {
    "BATCH_TO_SPACE_ND": _batch_to_space,
    "BROADCAST_ARGS": _broadcast_args,
    "BROADCAST_TO": lambda layer: layer.raw().op("Expand", layer.raw(1).cast("int64")),
    "CONCATENATION": _concatenation,
    "DEPTH_TO_SPACE": _depth_to_space,
    "EXPAND_DIMS": lambda layer: layer.raw().unsqueeze(*layer.numbers(1)),
    "FILL": _fill,
    "MIRROR_PAD": _mirror_pad,
    "PACK": _pack,
    "PAD": _pad,
    "PADV2": _pad,
    "RANGE": _range,
    "RANK": lambda layer: layer.graph.constant(np.asarray(layer.raw().rank)),
    "RESHAPE": _reshape,
    "REVERSE_V2": _reverse,
    "SHAPE": _shape,
    "SLICE": _slice,
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "SPACE_TO_DEPTH": _space_to_depth,
    "SPLIT": _split,
    "SPLIT_V": _split_by_sizes,
    "SQUEEZE": _squeeze,
    "STRIDED_SLICE": _strided_slice,
    "TILE": lambda layer: layer.raw().op("Tile", layer.raw(1).cast("int64")),
    "TRANSPOSE": lambda layer: layer.raw().permute(*(axis % layer.raw().rank for axis in layer.numbers(1))),
    "UNPACK": _unpack,
    "ZEROS_LIKE": lambda layer: layer.raw().like(0).expand(*layer.raw().all_sizes()),
}
