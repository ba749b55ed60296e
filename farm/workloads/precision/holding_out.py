"""Which samples calibrate a lower precision, and which are held out to measure its accuracy."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import numpy as np

from farm.core.errors import InputError
from farm.core.runs.artifact import unmeasurable
from farm.core.runs.model_file import ModelFile
from farm.core.runs.workload import Compute, Cosine, Workload, is_in_onnx
from farm.workloads.tensors import Array

_GIVE = "give `samples`, an .npz file of real inputs"
_GIVE_FOR_INT8 = (
    f"{_GIVE}, with at least two that differ, since those that calibrate int8 cannot also score it"
)


def split(samples: Sequence[Sequence[Array]], compute: Compute) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the numbers of the samples that calibrate, and of those that are held out.

    A repeated sample counts once, so that it cannot be on both sides. The choice is seeded instead of by
    place, because files are often sorted by class or by source.
    """
    if compute != Compute.INT8:
        return (), tuple(range(len(samples)))
    distinct: dict[bytes, int] = {}
    for number, sample in enumerate(samples):
        distinct.setdefault(hashlib.sha256(b"".join(array.tobytes() for array in sample)).digest(), number)
    shuffled = np.random.default_rng(0).permutation(list(distinct.values())).tolist()
    half = len(shuffled) // 2
    return tuple(sorted(shuffled[half:])), tuple(sorted(shuffled[:half]))


def lacking(generated: Sequence[str], held_out: int) -> str:
    """Return what the user must give before the accuracy can be measured, or nothing if it can be."""
    if not held_out:
        return _GIVE_FOR_INT8
    if generated:
        names = ", ".join(f'"{name}"' for name in generated)
        return f"{_GIVE} with values for {names}, since generated ones say nothing of real ones"
    return ""


def check(workload: Workload, computes: Sequence[Compute]) -> None:
    """Refuse a required accuracy that plainly cannot be measured, before anything is compiled."""
    definition, tolerance = workload.definition, workload.tolerance
    if workload.samples or not isinstance(tolerance, Cosine) or not is_in_onnx(definition):
        return
    has_inputs = isinstance(definition, ModelFile) and definition.inputs is not None
    for compute in computes:
        if compute == Compute.INT8 or (compute != Compute.FLOAT32 and not has_inputs):
            where = f"{workload.origin}: " if workload.origin else ""
            refusal = unmeasurable(tolerance, _GIVE_FOR_INT8 if compute == Compute.INT8 else _GIVE)
            raise InputError(f'{where}workload "{workload.name}" in {compute}: {refusal}')
