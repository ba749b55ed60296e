"""From the inventory to the GPU plug-in, and from what `farm-gpu` prints to a platform."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from farm.core.errors import Unreachable
from farm.core.lab.device import Backend, Device
from farm.core.lab.platform import Gpu, Platform

_FACT = re.compile(r"^farm-gpu (\w+)=(.*)$", re.MULTILINE)
# Arm's largest GPUs are sold as Immortalis, and some drivers give a code name, as in Mali-LODX.
_MALI = re.compile(r"\b(mali|immortalis)\b", re.IGNORECASE)
# Beyond this, CUDA's shared memory must be dynamic, which the target's limit does not describe.
_CUDA_STATIC_SHARED_BYTES = 48 * 1024


def environment(device: Device) -> dict[str, str]:
    """What the plug-in and `farm-gpu` need in order to choose the inventory's GPU."""
    if device.backend is Backend.CPU:
        return {}
    variables = {"FARM_GPU_INDEX": str(device.index)}
    if device.backend is Backend.CUDA:
        # CUDA counts from the fastest GPU. nvidia-smi, and so people and telemetry, count by bus.
        variables["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    else:
        variables["FARM_ALLOW_CPU_OPENCL"] = str(int(device.allow_cpu_opencl))
    return variables


def device_index(device: Device) -> int:
    """What a client passes to `remote.cuda` or `remote.cl`. Our plug-in shows it only the chosen GPU."""
    if device.backend is Backend.CPU or (device.managed and device.runtime_dir is None):
        return 0
    return device.index


def gpu_platform(device: Device, described: str, host: Platform) -> Platform:
    """From the output of `farm-gpu` and the CPU's platform. The inventory's `target` is applied later."""
    try:
        gpu = _read_gpu(dict(_FACT.findall(described)))
    except (KeyError, ValueError):
        raise Unreachable(
            "runtime",
            f"the description of the GPU is incomplete ({described.strip()[-200:]!r}); "
            "check the GPU's driver with clinfo or nvidia-smi",
        ) from None
    target = _target(device.backend, gpu) | {"host": host.target}
    return Platform(target, host.arch, device.backend, gpu)


def _read_gpu(facts: Mapping[str, str]) -> Gpu:
    capability = None
    if facts["compute_capability"].strip():
        major, minor = facts["compute_capability"].split(".")
        capability = (int(major), int(minor))
    return Gpu(
        name=facts["name"].strip(),
        vendor=facts["vendor"].strip(),
        driver=facts["driver"].strip(),
        compute_capability=capability,
        memory_bytes=int(facts["memory_bytes"]),
        max_allocation_bytes=int(facts["max_allocation_bytes"]),
        max_threads_per_block=int(facts["max_threads_per_block"]),
        max_shared_memory_bytes=int(facts["max_shared_memory_bytes"]),
        float16=bool(int(facts["float16"])),
        float64=bool(int(facts["float64"])),
        multiprocessors=int(facts.get("compute_units", 0)),
        is_cpu=bool(int(facts["is_cpu"])),
    )


def _target(backend: Backend, gpu: Gpu) -> dict[str, Any]:
    target: dict[str, Any] = {"kind": str(backend)}
    shared_bytes = gpu.max_shared_memory_bytes
    if gpu.compute_capability is not None:
        target["arch"] = "sm_{}{}".format(*gpu.compute_capability)
        shared_bytes = min(shared_bytes, _CUDA_STATIC_SHARED_BYTES)
    elif _MALI.search(gpu.name):
        target["device"] = "mali"
    # TVM has two names for the limit on threads, and different passes read each.
    return target | {
        "max_threads_per_block": gpu.max_threads_per_block,
        "max_num_threads": gpu.max_threads_per_block,
        "max_shared_memory_per_block": shared_bytes,
    }
