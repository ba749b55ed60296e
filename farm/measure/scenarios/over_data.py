"""Calls a model on each of its samples, for its accuracy. A job's first process does so after its timing."""

import numpy as np

from farm.core.runs.result import Accuracy
from farm.measure.accuracy import Array, accuracy, judged
from farm.measure.sample import Timing
from farm.measure.verify import saved_arrays


def measured(timing: Timing) -> Accuracy | None:
    """Return the accuracy over the artifact's samples, or else that of the outputs that were verified.

    A lower precision has none without samples, because generated inputs say nothing of real ones.
    """
    program = timing.program
    reference, outputs = program.artifact.reference, program.verified_outputs
    if reference is None or not outputs:
        return None
    if reference.samples:
        return judged(reference, _on_samples(timing), saved_arrays(program.artifact, "sample_out"))
    return None if reference.from_float else accuracy(outputs, program.expected, reference.is_network)


def _on_samples(timing: Timing) -> list[Array]:
    """Return each output, stacked. The last call is on the workload's own inputs again."""
    program, stacks = timing.program, saved_arrays(timing.program.artifact, "sample_in")
    inputs = program.arguments.tensors[: len(stacks)]
    own, found = [tensor.numpy() for tensor in inputs], []
    if len(stacks[0]) == 1 and all(map(np.array_equal, own, (stack[0] for stack in stacks))):
        return [output[np.newaxis] for output in program.verified_outputs]
    for arrays in (*zip(*stacks, strict=True), own):
        program.give(list(map(np.asarray, arrays)))
        program.call()
        found.append([tensor.numpy() for tensor in program.outputs()])
    program.retire_outputs()
    return [np.stack(each) for each in zip(*found[:-1], strict=True)]
