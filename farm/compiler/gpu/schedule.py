"""Gives a kernel the first GPU rule that applies to it and stays within the device's limits."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import tvm
from tvm import ir, s_tir, tirx
from tvm.s_tir import dlight

from farm.compiler import failures, inspection
from farm.compiler.gpu import generations, limits, mali, open_sizes, product, sums, threads, window
from farm.compiler.gpu.check import check_limits
from farm.core.lab.device import Backend
from farm.core.lab.platform import Platform
from farm.core.runs.artifact import Concern
from farm.core.runs.workload import Schedule

Scheduled = tuple[tirx.PrimFunc, str, Concern]
Rule = Callable[[tirx.PrimFunc], Scheduled | None]

# An OpenCL compiler is not told the work group's size, and may use too many registers for the largest.
_OPENCL_WORK_GROUP = 256


def schedule_kernel(
    func: tirx.PrimFunc, platform: Platform, schedule: Schedule, in_float16: bool = False
) -> Scheduled:
    """The scheduled function, the name of its rule, and any concern about it.

    `in_float16` allows float16 arithmetic in sums that were widened to float32.
    """
    if inspection.is_threaded(func):
        check_limits("the kernel", func, platform)
        return func, "as written", None
    limit = limits.allowed(platform)
    is_mali = "mali" in tvm.target.Target(dict(platform.target)).keys
    if platform.backend is Backend.OPENCL:
        modest = mali.WORK_GROUP if is_mali else _OPENCL_WORK_GROUP
        limit = dataclasses.replace(limit, threads=min(limit.threads, modest))
    rules: list[Rule] = []
    if inspection.has_open_sizes(func):
        rules += [functools.partial(_open_product, _tvm_rules(platform, limit)[0])] * (
            schedule is not Schedule.NAIVE
        )
        rules.append(functools.partial(_open, min(limit.threads, _OPENCL_WORK_GROUP)))
    elif schedule is not Schedule.NAIVE:
        rules += [
            functools.partial(_mali, limit.threads, in_float16)
            if is_mali
            else functools.partial(_one_sum, platform, limit)
        ]
        rules += _tvm_rules(platform, limit)
    rules.append(functools.partial(_naive, limit.threads))
    has_blocks = isinstance(func.body, s_tir.SBlockRealize) and inspection.find(
        func.body.block.body, s_tir.SBlock
    )
    for rule in rules if has_blocks else ():  # Every rule works on blocks.
        with failures.survived():
            found = rule(func)
            if found is not None and _runs_on_gpu(found[0]) and not limits.excess(found[0], limit):
                return found[0].with_attr("tirx.is_scheduled", True), found[1], found[2]
    return threads.one_thread(func).with_attr("tirx.is_scheduled", True), "one thread", "unscheduled"


def _tvm_rules(platform: Platform, limit: limits.WorkGroup) -> list[Rule]:
    """Most ignore a target's limits, so they are asked again as if for a smaller kind of GPU."""
    sizes = {
        "max_threads_per_block": limit.threads,
        "max_num_threads": limit.threads,
        "max_shared_memory_per_block": limit.shared_bytes,
    }
    target = tvm.target.Target({**platform.target, **sizes})
    # For this kind the rules use 64 threads, and matmul does not spend a minute importing tensor intrinsics.
    smaller = tvm.target.Target({"kind": "vulkan", **sizes})
    general = [
        ("gpu-matmul", dlight.gpu.Matmul(), smaller),
        ("gpu-gemv", dlight.gpu.GEMV(), target),
        ("gpu-reduction", dlight.gpu.Reduction(), target),
        ("gpu-reduction", dlight.gpu.Reduction(), smaller),
        ("gpu-general-reduction", dlight.gpu.GeneralReduction(), target),
        ("gpu-general-reduction", dlight.gpu.GeneralReduction(), smaller),
    ]
    return [*(functools.partial(_general, *each) for each in general), functools.partial(_fallback, target)]


def _runs_on_gpu(func: tirx.PrimFunc) -> bool:
    """TVM would compile any part that is left unbound as CPU code on GPU pointers."""
    kernels, outside = threads.launches(func)
    return bool(kernels) and not outside


def _one_sum(platform: Platform, limit: limits.WorkGroup, func: tirx.PrimFunc) -> Scheduled | None:
    if (whole := sums.read(func)) is None:
        return None
    count = generations.multiprocessors(platform)
    found = product.schedule(whole, limit, count, generations.has_tensor_cores(platform))
    found = found or window.schedule(whole, limit.threads, count)
    return None if found is None else (func.with_body(found[0]), found[1], None)


def _mali(group: int, in_float16: bool, func: tirx.PrimFunc) -> Scheduled | None:
    found = mali.schedule(func, group, in_float16)
    return None if found is None else (*found, None)


def _general(
    name: str, rule: dlight.ScheduleRule, target: tvm.target.Target, func: tirx.PrimFunc
) -> Scheduled | None:
    sums = (block for block in inspection.find(func.body, s_tir.SBlock) if block.init is not None)
    calls = {
        inspection.operator_name(call) for block in sums for call in inspection.find(block.body, ir.Call)
    }
    if isinstance(rule, dlight.gpu.Matmul) and "prim.if_then_else" in calls:
        return None  # It would load a padded image's margins, which lie outside the image.
    try:
        with target:
            sch = rule.apply(func, target, False)
    except (AssertionError, s_tir.ScheduleError):  # This is how TVM's rules often say that they do not apply.
        return None
    return None if sch is None else (sch.mod["main"], name, None)


def _fallback(target: tvm.target.Target, func: tirx.PrimFunc) -> Scheduled | None:
    sch = dlight.gpu.Fallback().apply(func, target, False)
    if sch is None:
        return None
    # With nothing to sum, a thread for each element is as good as any rule.
    if all(block.init is None for block in inspection.find(func.body, s_tir.SBlock)):
        return sch.mod["main"], "gpu-elementwise", None
    return sch.mod["main"], "gpu-fallback", "fallback"


def _open_product(rule: Rule, func: tirx.PrimFunc) -> Scheduled | None:
    """For some formulas of sizes, TVM does not cut a tile's buffers down to a fixed size."""
    if (found := rule(func)) is None:
        return None
    buffers = (
        each.buffer for each in inspection.find(limits.with_buffers_sized(found[0]).body, tirx.AllocBuffer)
    )
    return (
        found if all(each.scope() == "global" or inspection.tensor_of(each.ty) for each in buffers) else None
    )


def _open(group: int, func: tirx.PrimFunc) -> Scheduled | None:
    if (threaded := open_sizes.thread_per_element(func, group)) is None:
        return None
    if all(block.init is None for block in inspection.find(func.body, s_tir.SBlock)):
        return threaded, "gpu-elementwise", None
    return threaded, "gpu-fallback", "fallback"


def _naive(group: int, func: tirx.PrimFunc) -> Scheduled:
    return threads.thread_per_element(func, group), "naive", "unscheduled"
