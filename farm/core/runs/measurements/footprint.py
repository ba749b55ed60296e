"""What a model costs besides its calls."""

from __future__ import annotations

from farm.core.runs.measurements.quantity import Quantity

LOAD = Quantity(
    "load",
    "seconds",
    "How long the model took to load.",
    lambda result: [process.load_seconds for process in result.processes],
    least_change=0.01,
    drifts=True,
    slack=1.1,
)
FIRST_CALL = Quantity(
    "first_call",
    "seconds",
    "The time of a process's first call.",
    lambda result: [process.first_call_seconds for process in result.processes],
    least_change=0.01,
    drifts=True,
)
MEMORY = Quantity(
    "peak_memory",
    "bytes",
    "The resident memory of the model's process at its peak.",
    lambda result: [process.peak_memory_bytes for process in result.processes],
    least_change=4 << 20,  # Resident memory moves in huge pages of 2 MiB.
)
GPU_MEMORY = Quantity(
    "peak_gpu_memory",
    "bytes",
    "The most that the model held on its GPU.",
    lambda result: [process.peak_gpu_memory_bytes for process in result.processes],
    least_change=1 << 20,
)
ARTIFACT = Quantity(
    "artifact",
    "bytes",
    "The size of the model's code and weights.",
    lambda result: [result.artifact_bytes],
    least_change=256 << 10,
)
QUANTITIES = (LOAD, FIRST_CALL, MEMORY, GPU_MEMORY, ARTIFACT)
