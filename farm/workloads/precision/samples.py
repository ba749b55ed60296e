"""A workload's `samples`: several inputs by name, stacked on a new first axis."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from farm.core.errors import InputError, suggestion
from farm.workloads import onnx_inputs
from farm.workloads.tensors import Array

Sample = Mapping[str, Array]


def read(file: Path, shown: Path) -> list[Sample]:
    """`file` is a copy of the one that errors name."""
    stacks = onnx_inputs.given_arrays(file)
    counts = {name: len(stack) if stack.ndim else 0 for name, stack in stacks.items()}
    if len(set(counts.values())) != 1 or not all(counts.values()):
        found = ", ".join(f'{count} for "{name}"' for name, count in counts.items()) or "none"
        raise InputError(
            f"{shown}: the first axis counts the samples, alike for each input, but it has {found}"
        )
    return [{name: stack[n, ...] for name, stack in stacks.items()} for n in range(max(counts.values()))]


def check(sample: Sample, shapes: Mapping[str, tuple[int, ...]], shown: Path) -> None:
    for name, array in sample.items():
        if name not in shapes:
            raise InputError(f'{shown}: the model has no input "{name}"; {suggestion(name, shapes)}')
        if array.shape != shapes[name]:
            raise InputError(
                f'{shown}: each sample of "{name}" is {list(array.shape)}, but the model takes '
                f"{list(shapes[name])}; stack whole inputs on a new first axis"
            )


def completed(samples: Sequence[Sample], inputs: Sample, shown: Path) -> list[list[Array]]:
    """In the order and the types of `inputs`, which also stand in for those that the samples leave out."""
    check(samples[0], {name: array.shape for name, array in inputs.items()}, shown)
    return [[sample.get(name, own).astype(own.dtype) for name, own in inputs.items()] for sample in samples]
