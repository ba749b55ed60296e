"""The part of tuning that runs in a Builder, where a crash or a hang costs one piece of work.

Functions travel as TVM's JSON, because the actors that pass them on do not import TVM.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import tvm
from tvm import IRModule, tirx

from farm.compiler import codegen, inspection, pipeline, records, scheduling, targets, tensor_cache
from farm.compiler.cpu import schedule as cpu
from farm.compiler.frontend import unscheduled
from farm.compiler.program import MAIN, Program
from farm.compiler.stages import Stages
from farm.core.artifact import EXPECTED, LIBRARY, Artifact, BuildRequest, Reference
from farm.core.bundle import Bundle
from farm.core.errors import Unsupported
from farm.core.platform import Platform
from farm.core.workload import Schedule, Tensor, Workload
from farm.workloads import tensors, tolerance
from farm.workloads.tensors import Array

_MOST_UNSCHEDULED_FLOPS = 1e9


@dataclass(frozen=True)
class KernelSource:
    """A kernel before and after the default rule."""

    name: str
    calls: int
    digest: str
    unscheduled: str
    default: str
    default_digest: str


def sources(workload: Workload, platform: Platform) -> list[KernelSource]:
    """Of the distinct kernels."""
    request = BuildRequest(workload, Schedule.DEFAULT, platform)
    found: dict[str, KernelSource] = {}
    for name, (func, calls) in pipeline.fused_kernels(workload, platform).items():
        digest = records.digest(func)
        if twin := found.get(digest):
            found[digest] = replace(twin, calls=twin.calls + calls)
            continue
        default = scheduling.schedule_kernel(func, request)[0]
        before, after = tvm.ir.save_json(func), tvm.ir.save_json(default)
        found[digest] = KernelSource(name, calls, digest, before, after, records.digest(default))
    return list(found.values())


def prepare(source: KernelSource, platform: Platform, folder: Path) -> Artifact:
    """The kernel alone under the default rule, with the inputs and outputs that check each trial."""
    func = tvm.ir.load_json(source.unscheduled)
    if inspection.is_scheduled(func):
        raise Unsupported("its author scheduled it")
    args = tuple(filter(None, (inspection.tensor_of(parameter.ty) for parameter in func.params)))
    if len(args) < len(func.params):
        raise Unsupported("its arguments are not all tensors of a fixed shape")
    outputs, updated = inspection.written_arguments(func)
    inputs, expected = _example(func, args, outputs, updated)
    folder.mkdir(parents=True)
    compile_kernel(source.default, platform, folder / LIBRARY)
    tensor_cache.write(folder, {f"in_{index}": array for index, array in inputs.items()})
    bundle = Bundle.of(folder.iterdir())
    np.savez(folder / EXPECTED, allow_pickle=False, **{f"out_{n}": array for n, array in enumerate(expected)})
    return Artifact(
        source.digest,
        folder,
        bundle,
        "function",
        MAIN,
        args,
        outputs,
        updated,
        reference=Reference("the kernel's serial build", tolerance.for_user_code(arg.dtype for arg in args)),
        memory_bytes=sum(map(tensors.size_bytes, args)),
    )


def compile_kernel(func: str, platform: Platform, output: Path) -> None:
    stages = Stages()
    with stages("codegen"):
        module = codegen.generate(_alone(tvm.ir.load_json(func)), platform)
    with stages("link"):
        codegen.link(module, output, platform)


def _alone(func: tirx.PrimFunc) -> IRModule:
    return IRModule({MAIN: func.with_attr("global_symbol", MAIN)})


def _example(
    func: tirx.PrimFunc, args: tuple[Tensor, ...], outputs: tuple[int, ...], updated: tuple[int, ...]
) -> tuple[Mapping[int, Array], Sequence[Array]]:
    if inspection.flops(func) > _MOST_UNSCHEDULED_FLOPS:  # Unscheduled, it would take minutes.
        func = cpu.schedule_kernel(func, targets.resolve("llvm", None))[0]
    signed = {n: array for n, array in enumerate(tensors.random_arrays(args)) if n not in outputs}
    # A root or a logarithm of a negative input is NaN, which no trial could match.
    for inputs in (signed, {n: tensors.without_sign(array) for n, array in signed.items()}):
        expected = unscheduled.outputs(
            Program(_alone(func), "function", MAIN, args, inputs, outputs, updated)
        )
        if expected and not tensors.has_nan(expected):
            return inputs, expected
    raise Unsupported("it gives no usable output on random inputs, so trials could not be verified")
