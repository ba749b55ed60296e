"""The call that an export's `run` verifies. It is on the user's own data only if they ask for that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from farm.core.errors import Unsupported
from farm.core.runs.artifact import Artifact, Reference
from farm.measure.verify import saved_arrays
from farm.workloads import tensors
from farm.workloads.tensors import Array


@dataclass(frozen=True)
class Trial:
    inputs: Mapping[int, Array]
    """By argument, those that replace the artifact's own."""
    expected: Sequence[Array]
    reference: Reference | None


def chosen(artifact: Artifact, has_own_inputs: bool, with_inputs: bool) -> Trial:
    """Return the artifact's own call, or one on seeded inputs if its own would give the user's data away."""
    reference = artifact.reference
    for number, check in enumerate(artifact.checks if reference is None else ()):
        # A model whose outputs are random is verified with its noise off.
        if (
            check.reference
            and not check.random
            and check.args == artifact.args
            and (check.is_seeded or with_inputs)
        ):
            inputs, expected = (saved_arrays(artifact, f"check{number}_{side}") for side in ("in", "out"))
            return Trial(dict(enumerate(inputs)), expected, check.reference)
    if with_inputs or not has_own_inputs:
        return Trial({}, saved_arrays(artifact) if reference else (), reference)
    if reference is None:
        # Integers may be indices, and zero is always in range.
        generator, given = np.random.default_rng(0), enumerate(artifact.args)
        seeded = {
            n: tensors.random_array(arg, generator, range(1)) for n, arg in given if n not in artifact.outputs
        }
        return Trial(seeded, (), None)
    if (stand_in := reference.stand_in) is None or stand_in.failure:
        why = stand_in.failure if stand_in else "an earlier release built it, so run it again"
        raise Unsupported(
            f"an export holds seeded inputs in place of yours, but the model has no reference on them "
            f"({why}); to ship the input that is timed, pass --with-inputs, and make it one that may be seen"
        )
    return Trial(
        dict(enumerate(saved_arrays(artifact, "seeded_in"))),
        saved_arrays(artifact, "seeded_out"),
        replace(reference, source=stand_in.source, noise=stand_in.noise),
    )
