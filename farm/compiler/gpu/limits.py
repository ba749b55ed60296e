"""What one work group may use on a platform, and whether a scheduled function stays within it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import tvm
from tvm import IRModule, ir, s_tir, tirx

from farm.compiler import inspection
from farm.compiler.gpu import generations, threads
from farm.core.lab.device import Backend
from farm.core.lab.platform import Platform

# TVM's `cuda` target leaves both limits open; every CUDA GPU has these.
_CUDA_THREADS = 1024
_CUDA_SHARED_BYTES = 48 * 1024


@dataclass(frozen=True)
class WorkGroup:
    threads: int
    shared_bytes: int
    total_shared_bytes: int
    """With CUDA's dynamic shared memory, which has a higher limit."""


def allowed(platform: Platform) -> WorkGroup:
    """A user's target can lower the probed limits, but not raise them."""
    attributes = tvm.target.Target(dict(platform.target)).attrs
    names = ("max_threads_per_block", "max_num_threads")
    # TVM fills in a default for whichever of the two names was left out.
    stated = [platform.target[name] for name in names if name in platform.target]
    most_threads = int(min(stated, default=attributes.get(names[0], _CUDA_THREADS)))
    shared = total = int(attributes.get("max_shared_memory_per_block", _CUDA_SHARED_BYTES))
    gpu = platform.gpu
    if platform.backend is Backend.CUDA and shared >= _CUDA_SHARED_BYTES:
        shared = _CUDA_SHARED_BYTES
        total = gpu.max_shared_memory_bytes if gpu else generations.of(platform).shared_kib * 1024
    if gpu is None:
        return WorkGroup(most_threads, shared, total)
    most = gpu.max_shared_memory_bytes
    return WorkGroup(min(most_threads, gpu.max_threads_per_block), min(shared, most), min(total, most))


def needed(func: tirx.PrimFunc) -> WorkGroup:
    """The most that any of its kernels uses. A size known only at run time is the plug-in's to check."""
    sized = with_buffers_sized(func)
    if any(each.buffer.scope() == "shared.dyn" for each in inspection.find(sized.body, tirx.AllocBuffer)):
        kernels = _lowered_kernels(func)
    else:
        kernels, _ = threads.launches(sized)
    return WorkGroup(
        max(map(_threads, kernels), default=0),
        max((shared_bytes(kernel, ("shared",)) for kernel in kernels), default=0),
        max((shared_bytes(kernel, ("shared", "shared.dyn")) for kernel in kernels), default=0),
    )


def excess(func: tirx.PrimFunc, limit: WorkGroup) -> str | None:
    """What it needs too much of, in words."""
    need = needed(func)
    for what, used, most in (
        ("threads in a work group", need.threads, limit.threads),
        ("bytes of shared memory", need.shared_bytes, limit.shared_bytes),
        ("bytes of shared memory", need.total_shared_bytes, limit.total_shared_bytes),
    ):
        if used > most:
            return f"{used} {what}, and the limit is {most}"
    return None


def with_buffers_sized(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """A staging buffer has its source's whole shape until these passes cut it down to what is used."""
    passes = s_tir.transform
    steps = [
        passes.LowerCrossThreadReduction(),
        passes.LowerInitBlock(),
        passes.PlanAndUpdateBufferAllocationLocation(),
        passes.ConvertBlocksToOpaque(),
        passes.CompactBufferAllocation(),
        passes.LowerMatchBuffer(),
        passes.LowerOpaqueBlock(),
    ]
    return tvm.transform.Sequential(steps)(IRModule({"main": func}))["main"]


def _lowered_kernels(func: tirx.PrimFunc) -> list[tirx.Stmt]:
    """Late in lowering, TVM lays dynamic shared buffers over those that are no longer needed."""
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_80"}, host="llvm")
    mod = tirx.transform.BindTarget(target)(IRModule({"main": func.with_attr("global_symbol", "main")}))
    lowered = tirx.get_tir_pipeline("default")[0](mod)
    return [each.body for each in lowered.functions.values() if threads.launches(each)[0]]


def fixed(size: ir.Expr) -> int:
    return int(size) if isinstance(size, tirx.IntImm) else 1


def _threads(kernel: tirx.Stmt) -> int:
    extents: dict[str, int] = {}
    for name, extent in filter(None, map(threads.thread_axis, inspection.find(kernel, tirx.Stmt))):
        if name.startswith("threadIdx"):
            extents[name] = max(extents.get(name, 1), fixed(extent))
    return math.prod(extents.values())


def shared_bytes(kernel: tirx.Stmt, scopes: tuple[str, ...]) -> int:
    buffers = [allocation.buffer for allocation in inspection.find(kernel, tirx.AllocBuffer)]
    total = sum(_bytes(buffer) for buffer in buffers if buffer.scope() in scopes)
    # A later pass gives each sum across threads one shared element for each thread.
    sums = [buffer for buffer in buffers if buffer.name.startswith("cross_thread_")]
    return total + _threads(kernel) * sum(map(_bytes, sums))


def _bytes(buffer: tirx.Buffer) -> int:
    elements = math.prod(map(fixed, buffer.shape))
    if len(buffer.strides):  # Rows are padded against bank conflicts.
        elements = fixed(buffer.shape[0]) * fixed(buffer.strides[0])
    return elements * int(tvm.DataType(str(buffer.dtype)).itemsize)
