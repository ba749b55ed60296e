"""Operators that read or write at places which their data gives."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from farm.workloads.formats.tflite.graph import Size, Value
from farm.workloads.formats.tflite.layer import Layer, Rule, Stored


def _gather(layer: Layer) -> Value:
    x, indices = layer.raw(), layer.raw(1)
    axis, batches = layer.option("axis") % x.rank, layer.option("batchDims")
    batches += indices.rank * (batches < 0)
    if not batches:
        return x.take(indices, axis)
    found = x.move(axis, batches).op("GatherND", indices.cast("int64").unsqueeze(-1), batch_dims=batches)
    outer = range(indices.rank, indices.rank + axis - batches)
    return found.permute(
        *range(batches), *outer, *range(batches, outer.start), *range(outer.stop, found.rank)
    )


def _embedding_lookup(layer: Layer) -> Value:
    """A quantised table stays in its integers, and only the rows that are read become floats."""
    ids, table = layer.raw(), layer.stored(1)
    rows = table.value.take(ids)
    if table.scales is None or layer.outputs[0].dtype.kind != "f":
        return rows
    if not table.scales.scale.ndim:
        return Stored(rows.cast("int8"), table.scales).real()
    factors = ids.like(table.scales.scale).take(ids)
    return rows.cast("float32") * factors.unsqueeze(*range(ids.rank, rows.rank))


def _one_hot(layer: Layer) -> Value:
    indices, (depth,) = layer.raw().cast("int64"), layer.sizes(1)
    axis = layer.option("axis") % (indices.rank + 1)
    classes = layer.graph.counting(depth).unsqueeze(*range(1, indices.rank + 1 - axis))
    return layer.raw(2).reshape().where(indices.unsqueeze(axis).op("Equal", classes), layer.raw(3).reshape())


def _scatter(layer: Layer) -> Value:
    updates = layer.raw(1)
    zeros = updates.like(0).expand(*layer.sizes(2))
    return zeros.op("ScatterND", layer.raw().cast("int64"), updates, reduction="add")


def _sparse_to_dense(layer: Layer) -> Value:
    sizes = layer.sizes(1)
    indices = layer.raw().cast("int64").reshape(-1, len(sizes))
    return (
        layer.raw(3).reshape().expand(*sizes).op("ScatterND", indices, layer.raw(2).expand(indices.size(0)))
    )


def _by_segment(x: Value, ids: Value, count: Size, reduction: str, start: float) -> Value:
    """Rows with a negative id go to a spare segment."""
    ids = ids.cast("int64")
    places = ids.where(ids > -1, x.graph.vector([count])).unsqueeze(-1)
    room = x.like(start).expand(count + 1, *x.all_sizes()[ids.rank :])
    return room.op("ScatterND", places, x, reduction=reduction).slice({0: (0, count, 1)})


def _segment_sum(layer: Layer) -> Value:
    ids = layer.raw(1).cast("int64")
    count = ids.take([-1]) + 1 if ids.known is None else int(ids.known[-1]) + 1
    return _by_segment(layer.raw(), ids, count, "add", 0)


def _unsorted_segments(reduction: str, start: Callable[[Any], float]) -> Rule:
    def rule(layer: Layer) -> Value:
        x = layer.raw()
        limits = np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)
        first = np.asarray(start(limits)).item()
        return _by_segment(x, layer.raw(1), layer.sizes(2)[0], reduction, first)

    return rule


def _update_slice(layer: Layer) -> Value:
    x, update, is_inside = layer.raw(), layer.raw(1), layer.graph.constant(np.asarray(True))
    for axis, start in enumerate(layer.sizes(2)):
        if x.sizes[axis] is None or x.sizes[axis] != update.sizes[axis]:
            length, room = update.size(axis), x.graph.vector([x.size(axis) - update.size(axis)])
            places = x.graph.counting(x.size(axis)) - x.graph.vector([start]).op("Min", room).op("Max", 0)
            nearest = places.op("Min", length - 1).op("Max", 0)
            is_inside = is_inside.op("And", places.op("Equal", nearest).unsqueeze(*range(1, x.rank - axis)))
            update = update.take(nearest, axis)
    return update.where(is_inside, x)


def _reverse_sequence(layer: Layer) -> Value:
    x, time, batch = layer.raw(), layer.option("seqDim"), layer.option("batchDim")
    order = [batch, time, *(axis for axis in range(x.rank) if axis not in (batch, time))]
    lengths, steps = layer.raw(1).cast("int64").unsqueeze(1), x.graph.counting(x.size(time))
    places = (lengths - 1 - steps).where(steps < lengths, steps)
    return (
        x.permute(*order)
        .op("GatherND", places.unsqueeze(-1), batch_dims=1)
        .permute(*np.argsort(order).tolist())
    )


def _unique(layer: Layer) -> list[Value]:
    x = layer.raw()
    return (x if x.dtype.kind == "f" else x.cast("int64")).ops("Unique", count=3, sorted=0)[::2]


def _on_diagonal(x: Value, rows: Size, columns: Size) -> Value:
    return x.graph.counting(rows).unsqueeze(1).op("Equal", x.graph.counting(columns))


def _matrix_diag(layer: Layer) -> Value:
    x = layer.raw()
    return x.unsqueeze(-1).where(_on_diagonal(x, x.size(-1), x.size(-1)), 0)


def _matrix_set_diag(layer: Layer) -> Value:
    x, diagonal = layer.raw(), layer.raw(1)
    by_row = diagonal.take(x.graph.counting(x.size(-2)).op("Min", diagonal.size(-1) - 1), -1)
    return by_row.unsqueeze(-1).where(_on_diagonal(x, x.size(-2), x.size(-1)), x)


RULES: dict[str, Rule] = {
    "DYNAMIC_UPDATE_SLICE": _update_slice,
    "EMBEDDING_LOOKUP": _embedding_lookup,
    "GATHER": _gather,
    "GATHER_ND": lambda layer: layer.raw().op("GatherND", layer.raw(1).cast("int64")),
    "MATRIX_DIAG": _matrix_diag,
    "MATRIX_SET_DIAG": _matrix_set_diag,
    "ONE_HOT": _one_hot,
    "REVERSE_SEQUENCE": _reverse_sequence,
    "SCATTER_ND": _scatter,
    "SEGMENT_SUM": _segment_sum,
    "SPARSE_TO_DENSE": _sparse_to_dense,
    "UNIQUE": _unique,
    "UNSORTED_SEGMENT_MAX": _unsorted_segments("max", lambda limits: limits.min),
    "UNSORTED_SEGMENT_MIN": _unsorted_segments("min", lambda limits: limits.max),
    "UNSORTED_SEGMENT_PROD": _unsorted_segments("mul", lambda _: 1),
    "UNSORTED_SEGMENT_SUM": _unsorted_segments("add", lambda _: 0),
    "WHERE": lambda layer: layer.raw().op("NonZero").permute(1, 0),
}
