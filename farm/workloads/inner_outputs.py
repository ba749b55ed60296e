"""Makes the tensors inside a model its outputs, in the order of its nodes, so that each can be verified."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx

from farm.core.runs.artifact import Reference
from farm.workloads import onnx_runtime, tensors, tolerance
from farm.workloads.case import Case
from farm.workloads.precision import layers

MOST_BYTES = 256 << 20
"""Of the tensors that one artifact shows: the device must hold them all at once."""


def exposed(case: Case, skipped: int) -> Case:
    """As many as fit, after the first `skipped`. It overwrites the case's model."""
    assert case.model is not None
    if case.reference and case.reference.has_layers:
        return layers.apart(case, skipped, MOST_BYTES)
    model = onnx.load(case.model, load_external_data=False)
    inputs = {value.name: array for value, array in zip(model.graph.input, case.inputs.values(), strict=True)}
    varying = set(inputs)
    labels: dict[str, str] = {}
    for number, node in enumerate(model.graph.node):
        if varying.intersection(node.input) or any(each.HasField("g") for each in node.attribute):
            varying.update(filter(None, node.output))
            title = f'node "{node.name}"' if node.name else f"node {number}"
            labels |= {
                name: f'{title} ({node.op_type}), whose output "{name}"' for name in node.output if name
            }
    _save(model, list(labels), case)
    values = onnx_runtime.session(case.model).run(None, inputs)
    found = {name: value for name, value in zip(labels, values, strict=True) if tensors.is_comparable(value)}
    names = list(found)[skipped:]
    fitting = np.searchsorted(np.cumsum([found[name].nbytes for name in names]), MOST_BYTES, "right")
    names = names[: max(1, int(fitting))]
    _save(model, names, case)
    allowed = tolerance.for_user_code(found[name].dtype.name for name in names)
    shown = tuple(labels[name] for name in names)
    reference = Reference("onnxruntime", allowed, labels=shown, more=skipped + len(names) < len(found))
    return replace(case, expected=[found[name] for name in names], reference=reference, further=())


def _save(model: onnx.ModelProto, outputs: list[str], case: Case) -> None:
    assert case.model is not None
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    case.model.write_bytes(model.SerializeToString())
