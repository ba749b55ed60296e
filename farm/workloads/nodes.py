"""Lists an ONNX graph's nodes, with those of its branches and loops, by the names that a profile shows."""

from __future__ import annotations

import ast
import contextlib
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx

from farm.core.runs.layers import Node
from farm.workloads import onnx_file

_MODULES = "pkg.torch.onnx.name_scopes"


def listed(graph: onnx.GraphProto) -> tuple[Node, ...]:
    found: list[Node] = []
    _add(graph, ChainMap(), found)
    return tuple(found)


def titled_as_in(original: onnx.GraphProto, folded: Sequence[Node]) -> tuple[Node, ...]:
    """Give nodes their titles back, since onnxruntime's folding drops the notes that they come from."""
    titles = {node.name: node.title for node in listed(original)}
    return tuple(replace(node, title=titles.get(node.name, node.title)) for node in folded)


def name_of(proto: onnx.NodeProto) -> str:
    return str(proto.name or next(filter(None, proto.output), proto.op_type))


def name_all(file: Path) -> None:
    """Name each node that has no name, since a profiler would give it one that is in no graph."""
    model = onnx.load(file, load_external_data=False)
    every = (node for graph in onnx_file.graphs(model.graph) for node in graph.node)
    for number, node in enumerate(every):
        node.name = node.name or f"unnamed {node.op_type} {number}"
    file.write_bytes(model.SerializeToString())


def _add(graph: onnx.GraphProto, givers: ChainMap[str, int], found: list[Node]) -> list[int]:
    """Return the places of the nodes that give the graph's outputs."""
    for proto in graph.node:
        sources = [givers[name] for name in proto.input if name in givers]
        for body in (each.g for each in proto.attribute if each.HasField("g")):
            sources += _add(body, givers.new_child(), found)
        givers.update(dict.fromkeys(filter(None, proto.output), len(found)))
        found.append(Node(name_of(proto), _title(proto), proto.op_type, tuple(proto.output), tuple(sources)))
    return [givers[output.name] for output in graph.output if output.name in givers]


def _title(proto: onnx.NodeProto) -> str:
    """PyTorch's exporter only numbers its nodes, and notes beside each which modules it lies in."""
    for noted in (each.value for each in proto.metadata_props if each.key == _MODULES):
        with contextlib.suppress(ValueError, SyntaxError, LookupError, TypeError, AttributeError):
            if module := ast.literal_eval(noted)[-2]:
                return f"{module.replace('.', '/')}/{proto.op_type}"
    return name_of(proto)
