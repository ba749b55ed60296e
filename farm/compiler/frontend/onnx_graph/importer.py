"""Walks a model's nodes with every shape known. Each node takes the first of these steps that applies:

1. A rule for control flow, sequences or shapes resolves it, so that it leaves no trace.
2. With constant inputs, it is computed now.
3. A rule in `operators/` rewrites it as simpler nodes, or gives it a kernel.
4. TVM's converter takes it.
5. It is replaced by its definition.
"""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from tvm import IRModule, ir, relax

from farm.compiler import rewrite
from farm.compiler.frontend.onnx_graph import definitions, operators, samples, tvm_converters
from farm.compiler.frontend.onnx_graph.values import Node, Refused, Value, constant
from farm.compiler.inspection import tensor_of
from farm.compiler.program import MAIN
from farm.core.errors import FarmError, Unsupported
from farm.core.runs.artifact import ONLY_ALIKE, SAME_NUMBERS
from farm.core.runs.stages import sentence
from farm.workloads import onnx_file
from farm.workloads.tensors import DTYPES, Array

_MOST_NAMED = 5


def to_relax(model: onnx.ModelProto, inputs: Sequence[Array]) -> tuple[IRModule, tuple[str, ...]]:
    """For inputs of these shapes, and with what the user must be told."""
    graph = _Graph(model)
    scope: dict[str, Any] = {}
    parameters: list[relax.Var] = []
    for declared, array in zip(model.graph.input, inputs, strict=True):
        parameter = relax.Var(f"input_{len(parameters)}", relax.TensorType(array.shape, array.dtype.name))
        parameters.append(parameter)
        varying = Value(
            graph, array.shape, array.dtype.name, None, parameter, None, array, frozenset([declared.name])
        )
        scope[declared.name] = varying if array.size else constant(graph, array)
    with graph.builder.function(MAIN, parameters):
        with graph.builder.dataflow():
            outputs = graph.walk(model.graph, scope, definitions.opsets(model.opset_import))
            if not all(isinstance(value, Value) for value in outputs):
                raise Unsupported("one of its outputs is no tensor; export it with tensors only")
            exprs = [value.expr for value in outputs]
            result = graph.builder.emit_output(exprs[0] if len(exprs) == 1 else relax.Tuple(exprs))
        graph.builder.emit_func_output(result)
    return graph.builder.get(), graph.warnings()


class _Graph:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.builder = relax.BlockBuilder()
        self._functions = {(each.domain, each.name): each for each in model.functions}
        self._callers: Mapping[str, Any] = {}
        self._fixed: defaultdict[str, set[str]] = defaultdict(set)
        self._drawn: dict[str, None] = {}
        self._title = ""
        """Names the model's own node that is being imported, whatever a rule or a definition makes of it."""
        self._in_definition = False

    def warnings(self) -> tuple[str, ...]:
        found = []
        if self._fixed:
            names = ", ".join(f'"{name}"' for name in sorted(set().union(*self._fixed.values())))
            found.append(
                f"the values of {names} decide a size or a branch at {_first_few(self._fixed)}, which is "
                f"taken as a constant: {ONLY_ALIKE}"
            )
        if self._drawn:
            found.append(f"{_first_few(self._drawn)} {SAME_NUMBERS}, which were drawn when it was built")
        return tuple(found)

    def note_drawn(self) -> None:
        self._drawn[self._title] = None

    def fix(self, value: Value, node: Node) -> Array:
        if value.known is None:
            self._fixed[self._title or node.operator] |= value.inputs
        return samples.sample(value)

    def emit(self, expression: relax.Expr) -> Value:
        expression = self.builder.normalize(expression)
        if (known := rewrite.constant(self.builder, expression)) is not None:
            return constant(self, known)
        if (tensor := tensor_of(expression.ty)) is None:
            raise Refused("TVM leaves the size of its result open")
        if 0 in tensor.shape:
            return constant(self, np.empty(tensor.shape, tensor.dtype))
        bound = expression if isinstance(expression, ir.Var) else self.builder.emit(expression)
        return Value(self, tensor.shape, tensor.dtype, bound=bound)

    def run(self, body: onnx.GraphProto, inputs: Sequence[Any], node: Node) -> list[Any]:
        own = {declared.name: value for declared, value in zip(body.input, inputs, strict=True)}
        assert isinstance(node.scope, MutableMapping)
        return self.walk(body, ChainMap(own, node.scope), node.opsets)

    def walk(
        self, body: onnx.GraphProto, scope: MutableMapping[str, Any], opsets: Mapping[str, int]
    ) -> list[Any]:
        for tensor in body.initializer:
            scope.setdefault(tensor.name, constant(self, onnx.numpy_helper.to_array(tensor)))
        self._add_all(body.node, scope, opsets)
        return [scope[output.name] for output in body.output]

    def _add_all(
        self, protos: Iterable[onnx.NodeProto], scope: MutableMapping[str, Any], opsets: Mapping[str, int]
    ) -> None:
        outer = self._title
        for proto in protos:
            self._title = outer if self._in_definition else onnx_file.title(proto)
            inputs = [scope.get(name) for name in proto.input]
            attributes = definitions.attributes(proto.attribute, self._callers)
            wanted, domain = tuple(map(bool, proto.output)), definitions.domain(proto.domain)
            node = Node(self, proto.op_type, inputs, attributes, wanted, domain, opsets, proto.name, scope)
            try:
                outputs = self.add(node)
                if any(wanted[len(outputs) :]):
                    raise Refused(f"its output {len(outputs)}, counted from 0, is not implemented")
            except (Unsupported, MemoryError):
                raise
            except Exception as error:  # TVM's converters raise all sorts.
                cause = str(error) if isinstance(error, Refused | FarmError) else sentence(error)
                where = f' at node "{proto.name}"' if proto.name else ""
                raise Unsupported(
                    f"TVM cannot import the ONNX operator {proto.op_type} as it is used{where}: {cause}"
                ) from error
            scope.update((name, value) for name, value in zip(proto.output, outputs, strict=False) if name)
        self._title = outer

    def add(self, node: Node) -> list[Any]:
        key = f"{node.domain}.{node.operator}" if node.domain else node.operator
        if own := self._functions.get((node.domain, node.operator)):
            return self._call(node, own, definitions.attributes(own.attribute_proto, {}))
        if key in operators.RESOLVED:
            return _listed(operators.RESOLVED[key](node))
        given = [value for value in node.inputs if value is not None]
        if any(isinstance(value, list) for value in given):
            return self._by_definition(node, key)
        if all(value.known is not None for value in given):
            if onnx_file.is_random(node.operator):
                self.note_drawn()
            arrays = samples.evaluate(node, [value and value.known for value in node.inputs])
            if operators.quantized.keeps_weights_narrow(node):
                return [replace(self._computed(node, key)[0], known=arrays[0])]
            return [None if array is None else constant(self, array) for array in arrays]
        for dtype in {value.dtype for value in given} - set(DTYPES):
            raise Refused(f"the farm has no tensors of {dtype}")
        for position in operators.SIZE_OPERANDS.get(key, ()):
            if (value := node.operands(position + 1)[position]) is not None and value.known is None:
                node.inputs[position] = constant(self, self.fix(value, node))
                return self.add(node)
        depends = frozenset().union(*(value.inputs for value in given))
        return [
            value
            if value is None or value.known is not None
            else replace(value, source=(node, n), inputs=depends)
            for n, value in enumerate(self._computed(node, key))
        ]

    def _computed(self, node: Node, key: str) -> list[Any]:
        if key in operators.IN_FLOAT32 and node.inputs[0].dtype == "float16":
            wide = [each.cast("float32") if each and each.is_float else each for each in node.inputs]
            return [each and each.cast("float16") for each in self.add(replace(node, inputs=wide))]
        if key in operators.RULES and (outputs := operators.RULES[key](node)) is not None:
            return _listed(outputs)
        if not tvm_converters.knows(node) or (
            key in tvm_converters.BY_DEFINITION and definitions.standard(node)
        ):
            return self._by_definition(node, key)
        return list(map(self.emit, tvm_converters.convert(node)[: len(node.wanted)]))

    def _by_definition(self, node: Node, key: str) -> list[Any]:
        if (found := definitions.standard(node)) is None:
            raise Unsupported(
                f"it has no converter and no definition, so TVM cannot import the ONNX operator {key}"
            )
        outer, self._in_definition = self._in_definition, True
        try:
            return self._call(node, *found)
        finally:
            self._in_definition = outer

    def _call(self, node: Node, function: onnx.FunctionProto, defaults: dict[str, Any]) -> list[Any]:
        scope = dict(zip(function.input, node.inputs, strict=False))
        callers, self._callers = self._callers, defaults | dict(node.attributes)
        try:
            self._add_all(function.node, scope, dict(node.opsets) | definitions.opsets(function.opset_import))
        finally:
            self._callers = callers
        return [scope.get(name) for name in function.output]


def _first_few(titles: Iterable[str]) -> str:
    every = list(titles)
    more = f" and {len(every) - _MOST_NAMED} more" if len(every) > _MOST_NAMED else ""
    return ", ".join(every[:_MOST_NAMED]) + more


def _listed(outputs: Any) -> list[Any]:
    return list(outputs) if isinstance(outputs, tuple) else [outputs]
