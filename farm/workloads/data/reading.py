"""A workload's samples as the inputs of its model, one at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import onnx

from farm.core.errors import BadSamples, BuildFailed, InputError
from farm.core.runs.model_file import ModelFile
from farm.core.runs.sizes import SizeRange, with_ranges
from farm.core.runs.workload import Network, Workload
from farm.workloads import input_sizes, networks, onnx_inputs
from farm.workloads.case import Case
from farm.workloads.data import conversions, sources
from farm.workloads.data.conversions import Declared, Inputs, Sample
from farm.workloads.data.sources import Item
from farm.workloads.precision import cases
from farm.workloads.tensors import Array
from farm.workloads.user_code import UserCode


def declared_by(definition: Network | ModelFile, graph: onnx.GraphProto | None) -> Inputs:
    """Return a model's inputs, with the sizes that are known before any sample is."""
    if isinstance(definition, Network):
        return {networks.INPUT: Declared(networks.image(definition).shape, definition.dtype)}
    assert graph is not None
    with contextlib.suppress(InputError):  # The samples may give what is open.
        if not with_ranges(definition.shapes):
            resolved = onnx_inputs.resolve(graph, definition, onnx_inputs.given_arrays(definition.inputs))
            return {name: Declared(tensor.shape, tensor.dtype) for name, tensor in resolved.items()}
    found = {}
    for value in graph.input:
        sizes, kind = input_sizes.declared_in(value), value.type.tensor_type.elem_type
        shape = None if sizes is None else tuple(size if isinstance(size, int) else None for size in sizes)
        found[value.name] = Declared(
            shape, onnx.helper.tensor_dtype_to_np_dtype(kind or onnx.TensorProto.FLOAT).name
        )
    return found


class Reader:
    def __init__(self, workload: Workload, inputs: Inputs) -> None:
        assert workload.samples
        self.source = sources.opened(workload.samples, inputs)
        self._preprocess, self._inputs, self._code = workload.preprocess, inputs, UserCode()

    def __iter__(self) -> Iterator[tuple[Item, Sample]]:
        for item in self.source.items():
            try:
                yield item, conversions.fitted(self._converted(item), self._inputs)
            except (BadSamples, BuildFailed) as error:
                raise BadSamples(f"{item.place}: {error}") from None

    def _converted(self, item: Item) -> object:
        if self._preprocess is None:
            return self.source.convert(item.raw, self._inputs)
        with self._code.function(self._preprocess) as function:
            return function(item.raw)


def completer(definition: Network | ModelFile, case: Case) -> Callable[[Item, Sample], list[Array]]:
    """Return what gives a sample the inputs that it leaves out, and refuses one of a size that cannot be."""
    assert case.model is not None
    own, graph = (
        dict(zip(cases.input_names(case), case.inputs.values(), strict=True)),
        cases.graph_of(case.model),
    )

    def complete(item: Item, sample: Sample) -> list[Array]:
        if not (case.ranges and isinstance(definition, ModelFile)):
            require_shapes(item, sample, {name: array.shape for name, array in own.items()})
            return [sample.get(name, array).astype(array.dtype) for name, array in own.items()]
        ranges = {name: SizeRange(*ends) for name, ends in case.ranges.items()}
        try:
            sized = onnx_inputs.resolve(graph, definition.changed(definition.file, ranges), sample)
        except InputError as error:
            raise BadSamples(f"{item.place}: {error}") from None
        fitting = {name: array for name, array in own.items() if array.shape == sized[name].shape}
        return [*onnx_inputs.arrays(graph, sized, {**fitting, **sample}).values()]

    return complete


def require_shapes(item: Item, sample: Sample, shapes: dict[str, tuple[int, ...]]) -> None:
    for name, array in sample.items():
        if array.shape != shapes[name]:
            raise BadSamples(
                f'{item.place}: "{name}" is {list(array.shape)}, but the model is built for '
                f"{list(shapes[name])}; pad or resize every sample to that, or give a range of sizes"
            )
