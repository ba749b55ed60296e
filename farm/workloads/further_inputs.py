"""The inputs that a model is verified on beside its own: other sizes, other branches, and its noise off."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from farm.core.errors import BuildFailed
from farm.core.runs.artifact import Check, Reference
from farm.core.runs.sizes import Point, SizeRange
from farm.core.runs.workload import Compute, Tensor
from farm.workloads import (
    branches,
    deciders,
    input_sizes,
    isolation,
    onnx_file,
    onnx_inputs,
    onnx_runtime,
    randomness,
    references,
    stand_ins,
    tensors,
    tolerance,
)
from farm.workloads.case import Case, Further
from farm.workloads.precision import cases
from farm.workloads.tensors import Array

_SEARCH_CALLS = 8
"""The search for other branches may take this many times the usual work."""
_ALL_EMPTY = "its outputs are empty on every input tried, which verifies little; give real `inputs`"


def added_to(case: Case, given: Collection[str], compute: Compute, usual_seconds: float) -> Case:
    """`given` names the inputs that hold the user's values."""
    maker = _Maker(case, given, compute)
    found = [*maker.at_timed_sizes()]
    if maker.reference and (case.ranges or deciders.decisions(maker.graph)):
        with contextlib.suppress(BuildFailed):  # The search crashed or did not end, which shows nothing.
            found += isolation.in_child(lambda: [*maker.searched()], _SEARCH_CALLS * usual_seconds)
    known = [*(case.expected or ()), *(array for each in found for array in each.expected)]
    if case.reference and not any(array.size for array in known):
        case = replace(case, warnings=(*case.warnings, _ALL_EMPTY))
    if case.reference or not maker.reference:
        return replace(case, further=found)
    if given and (quiet := maker.without_noise(stand_ins.seeded_inputs(case), "on seeded inputs", None)):
        found.append(replace(quiet, check=replace(quiet.check, is_seeded=True)))
    compared = [each.check for each in found if len(each.check.random) < len(each.expected)]
    if not compared:
        return replace(case, further=found)
    how = "with its noise scaled to 0" if any(not c.random for c in compared) else "only where they are not"
    others = tuple(text for text in case.warnings if text != references.RANDOM)
    return replace(
        case, further=found, warnings=(*others, f"its outputs are random, so they are compared {how}")
    )


class _Maker:
    def __init__(self, case: Case, given: Collection[str], compute: Compute) -> None:
        assert case.model is not None
        self._case, self._model, self._given, self._compute = case, case.model, given, compute
        self.graph = cases.graph_of(case.model)
        self._own = dict(zip(cases.input_names(case), case.inputs.values(), strict=True))
        self._dimensions = {value.name: onnx_inputs.fixed_dimensions(value) for value in self.graph.input}
        self._own_sizes = {
            str(size): had
            for name, array in self._own.items()
            for size, had in zip(self._dimensions[name], array.shape, strict=False)
            if size in case.ranges
        }
        self._draws = onnx_file.draws_numbers(self.graph)

    @functools.cached_property
    def reference(self) -> Reference | None:
        """A model whose own outputs are random has none for those, but it can have one on other inputs."""
        if self._case.reference:
            return replace(self._case.reference, source=stand_ins.source(self._case), noise=())
        if references.RANDOM not in self._case.warnings:
            return None
        try:
            onnx_runtime.outputs(self._model, self._own)
        except BuildFailed:
            return None
        return Reference(
            "onnxruntime", tolerance.for_user_code(onnx_file.dtypes(self.graph)), is_network=True
        )

    def at_timed_sizes(self) -> Iterator[Further]:
        points = {point: self._sizes_at(point) for point in Point} if self._case.ranges else {}
        is_timed = not points or self._own_sizes in points.values()
        if self.reference and not (is_timed and self._case.reference):
            yield from self._with_quiet(self._own, "on its own inputs", None)
        for point, sizes in points.items():
            if sizes != self._own_sizes and (point != Point.BETWEEN or sizes != points[Point.MOST]):
                try:
                    yield from self._with_quiet(self._resized(sizes), _titled(sizes), point)
                except BuildFailed as failure:
                    raise BuildFailed(f"{_titled(sizes)}, {failure}") from None

    def searched(self) -> Iterator[Further]:
        """The model may refuse any of these, and is then not held to it."""
        odd = {
            name: min(size | 1, self._case.ranges[name][1])
            for name, size in self._sizes_at(Point.BETWEEN).items()
        }
        trials: list[tuple[str, Mapping[str, Array]]] = []
        if odd not in (self._own_sizes, *map(self._sizes_at, Point)):  # Loops over round sizes have no tails.
            trials.append((_titled(odd), self._resized(odd)))
        if self._case.reference and deciders.decisions(self.graph):
            with contextlib.suppress(Exception):  # onnxruntime's errors share no narrower base.
                trials += branches.other_inputs(self._model, self._own)
        for title, inputs in trials:
            with contextlib.suppress(Exception):
                yield from list(self._with_quiet(inputs, title, None))

    def without_noise(self, inputs: Mapping[str, Array], title: str, point: Point | None) -> Further | None:
        with contextlib.suppress(BuildFailed):
            if quiet := randomness.without_noise(self._run, [*inputs.values()]):
                made = self._made(dict(zip(inputs, quiet, strict=True)), f"{title} and with no noise", point)
                return replace(made, check=replace(made.check, is_timed=False))
        return None

    def _with_quiet(self, inputs: Mapping[str, Array], title: str, point: Point | None) -> Iterator[Further]:
        yield (made := self._made(inputs, title, point))
        if made.check.random and (quiet := self.without_noise(inputs, title, point)):
            yield quiet

    def _made(self, inputs: Mapping[str, Array], title: str, point: Point | None) -> Further:
        arrays, reference = [*inputs.values()], self.reference
        args = tuple(map(tensors.describe, arrays))
        check = Check(title, args, None, point, is_timed=point is not None, is_seeded=not self._given)
        if reference is None:
            return Further(check, arrays, ())
        if tensors.has_nan(expected := self._run(arrays)):
            raise BuildFailed(f"its reference ({reference.source}) gives NaN; give real `inputs`")
        random = randomness.varying_outputs(self._run, arrays) if self._draws else ()
        if not random:
            case = replace(self._case, args=args, inputs=dict(enumerate(arrays)))
            reference = cases.with_noise(case.expecting(expected, reference), self._compute).reference
        elif self._compute != Compute.FLOAT32:  # The others have no limits for their rounding then.
            random = tuple(range(len(expected)))
        return Further(replace(check, reference=reference, random=random), arrays, expected)

    def _run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        try:
            return self._runner(inputs)
        except Exception as error:  # The runtimes' errors share no narrower base.
            raise BuildFailed(f"the model cannot run; check `shapes`: {onnx_runtime.cause(error)}") from None

    @functools.cached_property
    def _runner(self) -> randomness.Run:
        return stand_ins.runner(self._case)

    def _sizes_at(self, point: Point) -> dict[str, int]:
        return {name: SizeRange(*ends).at(point) for name, ends in self._case.ranges.items()}

    def _resized(self, sizes: Mapping[str, int]) -> dict[str, Array]:
        """The user's values are stretched to these sizes, and the others are generated again."""
        wanted = {
            name: Tensor(input_sizes.shape_of(self._dimensions[name], sizes), array.dtype.name)
            for name, array in self._own.items()
        }
        kept = {
            name: tensors.stretched(array, wanted[name].shape)
            for name, array in self._own.items()
            if (name in self._given or array.shape == wanted[name].shape)
            and array.size
            and onnx_inputs.whole_length(name, wanted) is None
        }
        inputs = onnx_inputs.arrays(self.graph, wanted, kept)
        if self.reference and tensors.has_nan(self._run([*inputs.values()])):
            inputs |= {name: tensors.without_sign(inputs[name]) for name in inputs if name not in kept}
        return inputs


def _titled(sizes: Mapping[str, int]) -> str:
    return f"at {', '.join(f'{name}={size}' for name, size in sizes.items())}"
