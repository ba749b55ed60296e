"""What can be measured. Every path is absolute."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Literal

NETWORKS = ("resnet18", "resnet50", "resnet101", "vgg16", "mobilenet_v2")


class Schedule(StrEnum):
    NAIVE = "naive"
    DEFAULT = "default"
    TUNED = "tuned"


@dataclass(frozen=True)
class Matmul:
    """A[m, k] times B[k, n]; with `op="dense"`, times the transpose of W[n, k]."""

    op: Literal["matmul", "dense"] = "matmul"
    m: int = 512
    n: int = 512
    k: int = 512
    dtype: str = "float32"


@dataclass(frozen=True)
class Conv2d:
    """NCHW input and OIHW weights. Pairs are (height, width)."""

    op: Literal["conv2d"] = "conv2d"
    batch: int = 1
    in_channels: int = 128
    out_channels: int = 128
    height: int = 28
    width: int = 28
    kernel: tuple[int, int] = (3, 3)
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (1, 1)
    dilation: tuple[int, int] = (1, 1)
    groups: int = 1
    algorithm: Literal["direct", "winograd"] = "direct"
    dtype: str = "float32"


@dataclass(frozen=True)
class Network:
    """One of NETWORKS, with seeded weights."""

    model: str
    batch: int = 1
    image_size: int = 224
    dtype: str = "float32"


@dataclass(frozen=True)
class OnnxModel:
    onnx: Path
    shapes: Mapping[str, int | tuple[int, ...]] = field(default_factory=dict)
    """Sizes by symbolic dimension, or whole shapes by input."""
    inputs: Path | None = None
    """An .npz file of inputs by name."""


@dataclass(frozen=True)
class UserFunction:
    """A function in a user's Python file."""

    file: Path
    function: str


Callable = UserFunction
"""Its released name."""


@dataclass(frozen=True)
class PythonKernel:
    python: UserFunction
    """Returns a PrimFunc or an IRModule."""
    reference: UserFunction | None = None
    """Takes the inputs as NumPy arrays and returns the output, or a tuple of them."""


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    dtype: str = "float32"


@dataclass(frozen=True)
class Library:
    library: Path
    function: str
    args: tuple[Tensor, ...] = ()
    reference: UserFunction | None = None
    """Takes the leading arguments and returns what the function must write to the others."""


Definition = Matmul | Conv2d | Network | OnnxModel | PythonKernel | Library


@dataclass(frozen=True)
class Workload:
    name: str
    definition: Definition
    origin: str = field(default="", compare=False)
    """`file:line` of the entry, to start error messages with."""


@dataclass(frozen=True)
class Suite:
    workloads: tuple[Workload, ...]
    schedules: tuple[Schedule, ...] = (Schedule.DEFAULT,)
