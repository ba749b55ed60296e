"""Builds an ONNX graph node by node, with ONNX's own inference of each value's type and sizes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from farm.core.errors import Unsupported
from farm.workloads.onnx_file import NEWEST_IR, REFERENCE_ERROR
from farm.workloads.tensors import Array

OPSET = 21
_OPSET_WITHOUT_16_BITS = 20
"""At 21, onnxruntime's own optimiser can break an int8 graph that has a Transpose after DequantizeLinear."""
_MOST_SIZES = 16
"""A longer constant is no shape, so inference need not see it."""
_NARROW = ("int8", "int16", "uint16", "uint32")
_LACKING = {
    **dict.fromkeys(("Pad", "Resize"), ("int16", "uint16", "bool")),
    **dict.fromkeys(("Max", "Min", "Clip", "Tile", "Expand"), ("int16", "uint16")),
    **dict.fromkeys(("ArgMax", "ArgMin", "TopK", "NonZero"), ("uint8", *_NARROW)),
    "Where": ("bool", *_NARROW),
}
"""onnxruntime has no kernel for these types, so such values pass through int32."""


@dataclass(eq=False)
class Value:
    graph: Graph
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...] | None
    """None stands for a size, or a rank, that is not known before the model runs."""
    known: Array | None = None
    name: str = ""
    reference_error: float = 0
    """See `approximate`."""

    @property
    def sizes(self) -> tuple[int | None, ...]:
        if self.shape is None:
            raise Unsupported("the rank of one of its tensors is unknown")
        return self.shape

    @property
    def rank(self) -> int:
        return len(self.sizes)

    def size(self, axis: int) -> Size:
        axis %= self.rank
        known = self.sizes[axis]
        return self.op("Shape", start=axis, end=axis + 1) if known is None else known

    def all_sizes(self) -> list[Size]:
        return [self.size(axis) for axis in range(self.rank)]

    def like(self, other: Operand) -> Value:
        """A plain number takes this value's type."""
        if isinstance(other, Value):
            return other
        return self.graph.constant(np.asarray(other, self.dtype if isinstance(other, int | float) else None))

    def ops(self, kind: str, *others: Operand | None, count: int, **attributes: Any) -> list[Value]:
        inputs = [self, *(None if other is None else self.like(other) for other in others)]
        narrow = inputs[1 if kind == "Where" else 0]
        if narrow is None or narrow.dtype.name not in _LACKING.get(kind, ()):
            return self.graph.add(kind, inputs, count, attributes)
        first = int(kind == "Where")
        wide = [
            each.cast("int32") if each and place >= first and each.dtype == narrow.dtype else each
            for place, each in enumerate(inputs)
        ]
        results = self.graph.add(kind, wide, count, attributes)
        return [each.cast(narrow.dtype) if each.dtype == np.int32 else each for each in results]

    def op(self, kind: str, *others: Operand | None, **attributes: Any) -> Value:
        """Return the result of an ONNX operator that has this value as its first input."""
        return self.ops(kind, *others, count=1, **attributes)[0]

    def __add__(self, other: Operand | None) -> Value:
        return self if other is None else self.op("Add", other)

    def __sub__(self, other: Operand) -> Value:
        return self.op("Sub", other)

    def __rsub__(self, other: Operand) -> Value:
        return self.like(other).op("Sub", self)

    def __mul__(self, other: Operand) -> Value:
        return self if isinstance(other, int | float) and other == 1 else self.op("Mul", other)

    def __truediv__(self, other: Operand) -> Value:
        return self.op("Div", other)

    def __matmul__(self, other: Operand) -> Value:
        return self.op("MatMul", other)

    def __lt__(self, other: Value | float) -> Value:
        return self.op("Less", other)

    def __gt__(self, other: Value | float) -> Value:
        return self.op("Greater", other)

    __radd__, __rmul__ = __add__, __mul__
    __floordiv__ = __truediv__  # Sizes are never negative.

    def where(self, condition: Operand, otherwise: Operand) -> Value:
        return self.like(condition).op("Where", self, self.like(otherwise))

    def cast(self, dtype: Any) -> Value:
        if self.dtype == dtype:
            return self
        if self.known is not None:
            return self.like(self.known.astype(dtype))
        return self.op("Cast", to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, *sizes: Size) -> Value:
        shape = self.graph.vector(sizes)
        if self.known is not None and shape.known is not None:
            return self.like(self.known.reshape(shape.known))
        if sizes == self.shape:
            return self
        result = self.op("Reshape", shape, allowzero=int(0 in sizes))
        if shape.known is None:
            result.shape = tuple(size if isinstance(size, int) and size >= 0 else None for size in sizes)
        return result

    def permute(self, *axes: int) -> Value:
        if list(axes) == sorted(axes):
            return self
        if self.known is not None:
            return self.like(self.known.transpose(axes))
        return self.op("Transpose", perm=list(axes))

    def move(self, axis: int, to: int) -> Value:
        order = [each for each in range(self.rank) if each != axis % self.rank]
        order.insert(to % self.rank, axis % self.rank)
        return self.permute(*order)

    def unsqueeze(self, *axes: int) -> Value:
        if self.known is not None:
            return self.like(np.expand_dims(self.known, axes))
        return self.op("Unsqueeze", self.graph.vector(axes)) if axes else self

    def squeeze(self, *axes: int) -> Value:
        return self.op("Squeeze", self.graph.vector(axes)) if axes else self

    def expand(self, *sizes: Size) -> Value:
        return self.op("Expand", self.graph.vector(sizes))

    def slice(self, parts: Mapping[int, tuple[Size, Size, int]]) -> Value:
        """`parts` has a start, an end and a step for each axis that is cut."""
        if not parts:
            return self
        starts, ends, steps = map(self.graph.vector, zip(*parts.values(), strict=True))
        return self.op("Slice", starts, ends, self.graph.vector(parts), steps)

    def take(self, indices: Operand | Sequence[int], axis: int = 0) -> Value:
        return self.op("Gather", indices if isinstance(indices, Value) else np.asarray(indices), axis=axis)

    def reduce(self, kind: str, axes: Sequence[int], keep: bool = False) -> Value:
        return self.op(f"Reduce{kind}", self.graph.vector(axes), keepdims=int(keep)) if axes else self

    def approximate(self, share: float) -> Value:
        """Note that LiteRT's value may be off by this share of the tensor's largest magnitude."""
        marked = self.op("Identity")
        marked.reference_error = share
        return marked


Operand: TypeAlias = Value | Array | float
Size: TypeAlias = int | Value
"""A number, or an int64 vector of one element."""


@dataclass(frozen=True)
class _Node:
    kind: str
    name: str
    inputs: Sequence[Value | None]
    outputs: Sequence[Value]
    attributes: Mapping[str, Any]


@dataclass
class Body:
    """The main graph, or one that is an attribute of a node."""

    inputs: Sequence[Value] = ()
    outputs: Sequence[Value] = ()
    nodes: list[_Node] = field(default_factory=list)


class Graph:
    def __init__(self) -> None:
        self.body = Body()
        """New nodes go here."""
        self.title = ""
        """New nodes are named after this."""
        self._uses: Counter[str] = Counter()
        self._rounds_to_16_bits = False

    def constant(self, array: Array) -> Value:
        return Value(self, array.dtype, array.shape, np.asarray(array))

    def vector(self, sizes: Iterable[Size]) -> Value:
        every = list(sizes)
        if not any(isinstance(size, Value) for size in every):
            return self.constant(np.array(every, np.int64))
        return concat([size if isinstance(size, Value) else self.vector([size]) for size in every], 0)

    def counting(self, count: Size) -> Value:
        """Return the int64 numbers from 0 to before `count`."""
        if isinstance(count, int):
            return self.constant(np.arange(count, dtype=np.int64))
        return count.like(0).op("Range", count.reshape(), 1)

    def unique(self, name: str) -> str:
        self._uses[name] += 1
        return name if self._uses[name] == 1 else self.unique(f"{name}_{self._uses[name]}")

    def add(
        self, kind: str, inputs: Sequence[Value | None], count: int, attributes: Mapping[str, Any]
    ) -> list[Value]:
        names = [f"in{place}" if value else "" for place, value in enumerate(inputs)]
        given = {name: value for name, value in zip(names, inputs, strict=True) if value}
        node = helper.make_node(kind, names, [f"out{place}" for place in range(count)], **attributes)
        small = {n: v.known for n, v in given.items() if v.known is not None and v.known.size <= _MOST_SIZES}
        inferred = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(kind, OPSET),
            node,
            {name: _type(value) for name, value in given.items()},
            {name: numpy_helper.from_array(array) for name, array in small.items()},
            opset_imports=[helper.make_opsetid("", OPSET)],
        )
        outputs = [self._typed(inferred[name].tensor_type) for name in node.output]
        self.append(kind, inputs, outputs, **attributes)
        if kind in ("QuantizeLinear", "DequantizeLinear"):
            self._rounds_to_16_bits |= given["in2"].dtype.itemsize == 2
        return outputs

    def append(
        self, kind: str, inputs: Sequence[Value | None], outputs: Sequence[Value], **attributes: Any
    ) -> None:
        """Add a node whose outputs are described already."""
        self.body.nodes.append(_Node(kind, self.unique(f"{self.title}/{kind}"), inputs, outputs, attributes))

    def open(self, inputs: Sequence[Value]) -> Body:
        """Start a nested graph, and return the one that `close` goes back to."""
        outer, self.body = self.body, Body(inputs)
        return outer

    def close(self, outputs: Sequence[Value], outer: Body) -> Body:
        self.body.outputs = [value.op("Identity") for value in outputs]
        inner, self.body = self.body, outer
        return inner

    def model(self) -> onnx.ModelProto:
        weights: dict[Value, None] = {}
        graph = self._written(self.body, weights)
        for value in weights:
            assert value.known is not None
            graph.initializer.append(numpy_helper.from_array(value.known, value.name))
        opset = helper.make_opsetid("", OPSET if self._rounds_to_16_bits else _OPSET_WITHOUT_16_BITS)
        return helper.make_model(graph, opset_imports=[opset], ir_version=NEWEST_IR)

    def _written(self, body: Body, weights: dict[Value, None]) -> onnx.GraphProto:
        """Nodes whose outputs nothing reads are left out."""
        needed, nodes = set(body.outputs), []
        for node in reversed(body.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(_read_by(node))
                nodes.append(node)
        protos = []
        for node in reversed(nodes):
            weights.update((value, None) for value in node.inputs if value and value.known is not None)
            attributes = {
                name: self._written(value, weights) if isinstance(value, Body) else value
                for name, value in node.attributes.items()
            }
            inputs = [self._name(value, f"{node.name}/input") if value else "" for value in node.inputs]
            outputs = [self._name(value, f"{node.name}/output") for value in node.outputs]
            protos.append(helper.make_node(node.kind, inputs, outputs, node.name, **attributes))
            if error := node.outputs[0].reference_error:
                protos[-1].metadata_props.add(key=REFERENCE_ERROR, value=repr(error))
        taken, given = (
            [helper.make_value_info(self._name(value, "value"), _type(value)) for value in values]
            for values in (body.inputs, body.outputs)
        )
        return helper.make_graph(protos, self.unique("graph"), taken, given)

    def _name(self, value: Value, otherwise: str) -> str:
        value.name = value.name or self.unique(otherwise)
        return value.name

    def _typed(self, tensor: onnx.TypeProto.Tensor) -> Value:
        sizes = tuple(size.dim_value if size.HasField("dim_value") else None for size in tensor.shape.dim)
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.elem_type))
        return Value(self, dtype, sizes if tensor.HasField("shape") else None)


def concat(values: Sequence[Value], axis: int) -> Value:
    arrays = [value.known for value in values if value.known is not None]
    if len(arrays) == len(values):
        return values[0].like(np.concatenate(arrays, axis))
    return values[0].op("Concat", *values[1:], axis=axis) if len(values) > 1 else values[0]


def _type(value: Value) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)


def _read_by(node: _Node) -> set[Value]:
    inner = (each for body in node.attributes.values() if isinstance(body, Body) for each in body.nodes)
    return set(filter(None, node.inputs)).union(*map(_read_by, inner))
