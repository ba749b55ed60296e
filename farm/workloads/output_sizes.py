"""Finds outputs whose sizes depend on the inputs' values, where the farm's own importer cannot see that."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import onnx

from farm.core.errors import BuildFailed
from farm.core.runs.artifact import ONLY_ALIKE
from farm.core.runs.workload import Tensor
from farm.workloads import isolation, onnx_file, stand_ins
from farm.workloads.case import Case
from farm.workloads.formats import untranslated
from farm.workloads.precision import cases
from farm.workloads.tensors import Array

_LOUD = 1000


def warnings(case: Case, outputs: Sequence[Tensor], usual_seconds: float) -> tuple[str, ...]:
    """Return a warning if other inputs are seen to change the size of one of these `outputs`.

    Shape inference gives up on many models whose sizes are fixed, so it only says which to try. A change
    that no trial shows is left to the engine's shim, which fails the call.
    """
    assert case.model is not None
    read = untranslated(case.model)
    titles = read.output_nodes if read else _open_outputs(onnx.load(case.model, load_external_data=False))
    with contextlib.suppress(BuildFailed):  # A trial crashed or did not end, which shows nothing.
        if titles and (changed := isolation.in_child(lambda: _changed(case, outputs), usual_seconds)):
            where = f" at {titles[changed[0]]}" if changed[0] in titles else ""
            return (
                f"the values of its inputs decide the size of output {changed[0]}{where}, which is taken as "
                f"a constant: {ONLY_ALIKE}",
            )
    return ()


def _changed(case: Case, outputs: Sequence[Tensor]) -> list[int]:
    run = cases.runner(case)
    for inputs in _trials(case):
        with contextlib.suppress(Exception):  # The model need not take these values.
            pairs = enumerate(zip(run(inputs), outputs, strict=True))
            if changed := [number for number, (got, output) in pairs if got.shape != output.shape]:
                return changed
    return []


def _trials(case: Case) -> Iterator[list[Array]]:
    """One input is changed at a time, since the others may have to stay valid."""
    own, seeded = [*case.inputs.values()], [*stand_ins.seeded_inputs(case).values()]
    yield seeded
    for place, array in enumerate(seeded):
        others = [np.ones_like(array), np.zeros_like(array)]
        if array.dtype.kind == "f":
            others += [array * _LOUD, -np.abs(array)]
        for other in others:
            yield [*own[:place], np.asarray(other, array.dtype), *own[place + 1 :]]


def _open_outputs(model: onnx.ModelProto) -> dict[int, str]:
    """Return, for each output whose size cannot be inferred, the node at which it first cannot be."""
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    fixed = {tensor.name for tensor in graph.initializer} | {
        value.name
        for value in (*graph.input, *graph.value_info, *graph.output)
        if value.type.tensor_type.HasField("shape")
        and all(size.HasField("dim_value") for size in value.type.tensor_type.shape.dim)
    }
    opened_at: dict[str, str] = {}
    for node in graph.node:
        title = next((opened_at[name] for name in node.input if name in opened_at), onnx_file.title(node))
        opened_at |= {name: title for name in node.output if name and name not in fixed}
    return {n: opened_at[value.name] for n, value in enumerate(graph.output) if value.name in opened_at}
