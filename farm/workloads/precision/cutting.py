"""Cuts a model apart, so that its layers take given tensors in place of each other's results."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import onnx

from farm.workloads import onnx_file, onnx_runtime
from farm.workloads.precision.editing import bodies, drop_unread, name_uniquely, unused_names
from farm.workloads.tensors import Array


class Cutter:
    """It holds a model and one call's inputs. Each `If` is replaced by the branch that this call takes."""

    def __init__(self, path: Path, inputs: Sequence[Array]) -> None:
        self._path = path
        self.model = onnx.load(path, load_external_data=False)
        self.inputs = {value.name: array for value, array in zip(self.model.graph.input, inputs, strict=True)}
        name_uniquely(self.model)
        while branching := [node for node in self.model.graph.node if node.op_type == "If"]:
            conditions = list(dict.fromkeys(node.input[0] for node in branching))
            self._take_branches(self.values(conditions))

    def cut(self, fed: Mapping[str, Array], shown: Sequence[str]) -> onnx.ModelProto:
        """Return a model that computes the `shown` tensors. Who reads a `fed` one gets it as an input."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        graph, own = model.graph, dict(zip(fed, unused_names(model), strict=False))
        needed, nodes = {own.get(name, name) for name in shown}, []
        for node in reversed(graph.node):
            node.output[:] = [own.get(name, name) for name in node.output]
            if not needed.isdisjoint(node.output):
                needed.update(read_by(node))
                nodes.append(node)
        for part in (graph.node, graph.input, graph.output, graph.value_info):
            del part[:]
        graph.node.extend(reversed(nodes))
        graph.input.extend(declared(*each) for each in {**self.inputs, **fed}.items() if each[0] in needed)
        graph.output.extend(onnx.ValueInfoProto(name=own.get(name, name)) for name in shown)
        drop_unread(graph)
        return model

    def run(self, model: onnx.ModelProto, fed: Mapping[str, Array]) -> list[Array]:
        """Return the outputs of a model that `cut` gave."""
        (path := self._path.with_name("cut.onnx")).write_bytes(model.SerializeToString())
        return onnx_runtime.outputs(path, self.taken_by(model, fed))

    def taken_by(self, model: onnx.ModelProto, fed: Mapping[str, Array]) -> dict[str, Array]:
        given = {**self.inputs, **fed}
        return {value.name: given[value.name] for value in model.graph.input}

    def values(self, names: Sequence[str]) -> dict[str, Array]:
        """Return what these tensors hold in the whole model."""
        return dict(zip(names, self.run(self.cut({}, names), {}), strict=True)) if names else {}

    def _take_branches(self, conditions: Mapping[str, Array]) -> None:
        graph, nodes = self.model.graph, list(self.model.graph.node)
        del graph.node[:]
        for node in nodes:
            if node.op_type != "If":
                graph.node.append(node)
                continue
            taken = "then_branch" if conditions[node.input[0]].item() else "else_branch"
            (body,) = (each.g for each in node.attribute if each.name == taken)
            graph.initializer.extend(body.initializer)
            graph.node.extend(body.node)
            for inner, outer in zip(body.output, node.output, strict=True):
                graph.node.append(onnx.helper.make_node("Identity", [inner.name], [outer]))


def read_by(node: onnx.NodeProto) -> Iterable[str]:
    """Return the tensors that a node reads, also from within its graphs."""
    return [*filter(None, node.input), *(name for body in bodies(node) for name in onnx_file.reads(body))]


def declared(name: str, like: Array) -> onnx.ValueInfoProto:
    kind = onnx.helper.np_dtype_to_tensor_dtype(like.dtype)
    return onnx.helper.make_tensor_value_info(name, kind, like.shape)
