"""A workload as TVM's IR, with its case."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from tvm import IRModule

from farm.core.runs.layers import Node
from farm.core.runs.workload import Compute
from farm.workloads.case import Case

MAIN = "main"

Algorithm = Literal["direct", "winograd"]


@dataclass(frozen=True)
class Program:
    """The fields that `Artifact` also has mean the same there."""

    mod: IRModule | None
    """None for a prebuilt library."""
    case: Case
    kind: Literal["function", "model"] = "model"
    entry: str = MAIN
    algorithm: Algorithm | None = None
    """For convolutions; None leaves the choice to the compiler."""
    compute: Compute = Compute.FLOAT32
    """A 16-bit type asks the compiler to narrow the operands of its float32 products."""
    nodes: tuple[Node, ...] = ()
    """Those of the ONNX graph that it was imported from."""
