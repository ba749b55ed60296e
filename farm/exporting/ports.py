"""The names and the allowed sizes of an export's inputs and outputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from farm.core.runs.artifact import Artifact, Port, Signature
from farm.core.runs.workload import Tensor
from farm.workloads import dimensions, tensors
from farm.workloads.tensors import Array


def signature(artifact: Artifact, expected: Sequence[Array]) -> Signature:
    """Return the model's own signature. What has no names, as a kernel has none, gets numbered ones."""
    if artifact.signature:
        return artifact.signature
    read = [arg for number, arg in enumerate(artifact.args) if number not in artifact.outputs]
    written = [artifact.args[number] for number in sorted(artifact.outputs + artifact.updated)]
    return Signature(
        _numbered("input", read), _numbered("output", written or [*map(tensors.describe, expected)])
    )


def settings(signature: Signature) -> Iterator[tuple[object, ...]]:
    """Yield the lines of model.txt that say so."""
    for port in signature.inputs:
        yield "input", port.name
        ends = (dimensions.bounds(str(size), signature.ranges) for size in port.shape)
        yield "sizes", len(port.shape), *(end for pair in ends for end in pair)
    yield from _relations(signature)
    yield from (("output", port.name) for port in signature.outputs)
    if signature.is_random:
        yield "random", 1


def _relations(signature: Signature) -> Iterator[tuple[object, ...]]:
    """Yield a line for each axis that is a sum of multiples of others, which some engines do not check.

    It has the input and the axis, a constant, and then the input, the axis and the factor of each term.
    """
    axes = [
        (n, axis, size) for n, port in enumerate(signature.inputs) for axis, size in enumerate(port.shape)
    ]
    firsts = {size: (n, axis) for n, axis, size in reversed(axes) if size in signature.ranges}
    for number, axis, size in axes:
        is_follower = isinstance(size, str) and firsts.get(size) != (number, axis)
        if is_follower and (found := dimensions.as_sum(str(size), signature.ranges)):
            terms = (word for name, factor in found[1].items() for word in (*firsts[name], factor))
            yield "follows", number, axis, found[0], *terms


def _numbered(side: str, described: Sequence[Tensor]) -> tuple[Port, ...]:
    return tuple(Port(f"{side}_{number}", each.dtype, each.shape) for number, each in enumerate(described))
