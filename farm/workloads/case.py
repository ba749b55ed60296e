"""What a workload is run on and what it must give. It knows no engine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from farm.core.artifact import Reference
from farm.core.workload import Tensor
from farm.workloads import tensors
from farm.workloads.tensors import Array


@dataclass(frozen=True)
class Case:
    """The fields that `Artifact` also has mean the same there."""

    args: tuple[Tensor, ...]
    inputs: Mapping[int, Array]
    """By argument."""
    outputs: tuple[int, ...] = ()
    updated: tuple[int, ...] = ()
    expected: Sequence[Array] | None = None
    reference: Reference | None = None
    warnings: tuple[str, ...] = ()
    model: Path | None = None
    """An ONNX file with the inputs' shapes fixed, for a workload that is one."""

    @classmethod
    def on(cls, inputs: Sequence[Array], model: Path | None = None) -> Case:
        return cls(tuple(map(tensors.describe, inputs)), dict(enumerate(inputs)), model=model)

    @classmethod
    def seeded(
        cls, args: Sequence[Tensor], outputs: tuple[int, ...] = (), updated: tuple[int, ...] = ()
    ) -> Case:
        inputs = {
            index: array for index, array in enumerate(tensors.random_arrays(args)) if index not in outputs
        }
        return cls(tuple(args), inputs, outputs, updated)

    @property
    def written(self) -> tuple[int, ...]:
        return tuple(sorted(self.outputs + self.updated))

    def without_signs(self) -> Case:
        return replace(self, inputs={n: tensors.without_sign(array) for n, array in self.inputs.items()})

    def expecting(self, expected: Sequence[Array], reference: Reference) -> Case:
        return replace(self, expected=expected, reference=reference)
