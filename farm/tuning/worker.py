"""The part of tuning that runs in a Builder, where a crash or a hang costs one piece of work.

Functions travel as TVM's JSON, because the actors that pass them on do not import TVM.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import tvm
from tvm import IRModule, tirx

from farm.compiler import codegen, inspection, pipeline, records, scheduling, targets
from farm.compiler.cpu import schedule as cpu
from farm.compiler.frontend import unscheduled
from farm.compiler.program import MAIN, Program
from farm.core.errors import Unsupported
from farm.core.lab.platform import Platform
from farm.core.runs.artifact import LIBRARY, Artifact, BuildRequest
from farm.core.runs.stages import Stages
from farm.core.runs.variant import Variant
from farm.core.runs.workload import Workload
from farm.tuning.kernel_source import KernelSource
from farm.workloads import case_files, tensors
from farm.workloads.case import Case

_MOST_UNSCHEDULED_FLOPS = 1e9


def sources(
    workload: Workload, platform: Platform, ranks: Mapping[str, int] | None = None
) -> list[KernelSource]:
    """Of the distinct kernels."""
    request = BuildRequest(workload, Variant(), platform)
    found: dict[str, KernelSource] = {}
    for name, (func, calls) in pipeline.fused_kernels(workload, platform, ranks).items():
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
    case = _with_expected(func, Case.seeded(args, *inspection.written_arguments(func)))
    folder.mkdir(parents=True)
    compile_kernel(source.default, platform, folder / LIBRARY)
    return Artifact(
        source.digest,
        folder,
        case_files.write(folder, case),
        "function",
        MAIN,
        args,
        case.outputs,
        case.updated,
        reference=case.reference,
        memory_bytes=sum(arg.size_bytes for arg in args),
    )


def compile_kernel(func: str, platform: Platform, output: Path) -> None:
    stages = Stages()
    with stages("codegen"):
        module = codegen.generate(_alone(tvm.ir.load_json(func)), platform)
    with stages("link"):
        codegen.link(module, output, platform)


def _alone(func: tirx.PrimFunc) -> IRModule:
    return IRModule({MAIN: func.with_attr("global_symbol", MAIN)})


def _with_expected(func: tirx.PrimFunc, seeded: Case) -> Case:
    if inspection.flops(func) > _MOST_UNSCHEDULED_FLOPS:  # Unscheduled, it would take minutes.
        func = cpu.schedule_kernel(func, targets.resolve("llvm", None))[0]
    case = unscheduled.with_reference(
        Program(_alone(func), seeded, "function"), "the kernel's serial build"
    ).case
    if case.expected and not tensors.has_nan(case.expected):
        return case
    raise Unsupported("it gives no usable output on random inputs, so trials could not be verified")
