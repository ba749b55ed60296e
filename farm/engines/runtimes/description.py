"""What the farm must know of a runtime."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from farm.core.bundle import Wheel
from farm.core.device import Backend
from farm.core.workload import Compute, Engine

Settings = Mapping[str, str]


@dataclass(frozen=True)
class RuntimeDescription:
    engine: Engine
    formats: tuple[str, ...]
    """`ONNX`, `TFLite` or both."""
    wheel: Callable[[str], Wheel]
    """For an architecture."""
    settings: Callable[[Settings, Backend], Settings]
    """What its shim is told, given a suite's own settings."""
    backends: tuple[Backend, ...] = (Backend.CPU,)
    pins_threads: bool = False
    in_16_bits: Mapping[tuple[Compute, str], Settings] = field(default_factory=dict)
    """By precision and a CPU's architecture, the settings that make it compute a float32 model so."""
    when_quantized: Settings = field(default_factory=dict)
    """What it starts with for a quantised model."""
    without_vnni: Settings = field(default_factory=dict)
    """And what keeps its integer products from saturating on an x86 CPU that lacks those instructions."""
