"""The reference for a user's program that has none: its own plain, serial build on this CPU."""

from __future__ import annotations

import os
import signal
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import tvm
import tvm_ffi
from tvm import IRModule, relax, tirx

from farm.compiler import inspection, rewrite, special_values
from farm.compiler.cpu import passes
from farm.compiler.program import Program
from farm.core.errors import Unsupported
from farm.core.runs.artifact import Reference
from farm.workloads import tensors, tolerance
from farm.workloads.tensors import Array

_BASE_SECONDS = 15
_SLOWEST_FLOPS = 5e7
_WAITING = 4
"""The limit is on processor time, which load does not change. The clock's is this many times longer."""
_OUT_OF_TIME = (signal.SIGPROF, signal.SIGALRM)


class NoReference(Unsupported):
    def __init__(self, why: str, lasting: bool) -> None:
        super().__init__(f"its unscheduled build {why}")
        self.lasting = lasting
        """Whether another attempt would end the same."""


def with_reference(program: Program, source: str = "unscheduled build") -> Program:
    """Where there is none, the case says why. A kernel that crashes or hangs is left to the device."""
    case = program.case
    try:
        expected = outputs(program)
        if tensors.has_nan(expected):
            case = case.without_signs()
            expected = outputs(replace(program, case=case))
    except NoReference as error:
        why = f"{error}; give it a `reference`"
        if error.lasting:
            return replace(program, case=replace(case, warnings=(f"it is unverified because {why}",)))
        return replace(program, case=replace(case, reference_failure=f"it cannot be verified because {why}"))
    allowed = tolerance.for_user_code(each.dtype for each in (*case.args, *map(tensors.describe, expected)))
    return replace(program, case=case.expecting(expected, Reference(source, allowed)))


def outputs(program: Program) -> list[Array]:
    assert program.mod is not None
    if program.kind == "function" and not program.case.written:
        raise NoReference("is not seen to write to any argument", lasting=True)
    mod = relax.transform.DecomposeOpsForInference()(program.mod)
    if program.kind == "model":
        mod = rewrite.apply(mod, special_values.correct)
    functions = [
        func
        for func in relax.transform.LegalizeOps()(mod).functions.values()
        if isinstance(func, tirx.PrimFunc)
    ]
    if any(map(inspection.threads_cooperate, functions)):
        raise NoReference("would need a GPU's threads", lasting=True)
    limit = _BASE_SECONDS + round(
        max(inspection.graph_flops(mod), sum(map(inspection.flops, functions))) / _SLOWEST_FLOPS
    )
    with tempfile.TemporaryDirectory(prefix="farm-reference-") as scratch:
        file = Path(scratch, "outputs.npz")
        pid = os.fork()
        if pid == 0:
            try:
                _run(program, mod, file, limit)
                os._exit(0)
            except (MemoryError, OSError):
                os._exit(os.EX_TEMPFAIL)
            finally:
                os._exit(1)
        if code := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
            raise _failure(code, limit)
        with np.load(file) as saved:
            return list(saved.values())


def _failure(code: int, limit: int) -> NoReference:
    if -code in _OUT_OF_TIME:
        return NoReference(f"timed out on the machine that compiles, after {limit} s or more", lasting=False)
    if code == os.EX_TEMPFAIL:
        return NoReference("ran out of memory or disk on the machine that compiles", lasting=False)
    if code < 0:
        # An illegal instruction or address is its own doing. Any other signal came from outside.
        own = -code in (signal.SIGILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE)
        return NoReference(f"was killed by {signal.Signals(-code).name} on the machine that compiles", own)
    return NoReference("does not compile or run on the machine that compiles", lasting=True)


def _run(program: Program, mod: IRModule, file: Path, limit: int) -> None:
    # The default action ends the process even while it spins in native code.
    for number in _OUT_OF_TIME:
        signal.signal(number, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, limit)
    signal.alarm(_WAITING * limit)
    with Path(os.devnull).open("w") as nowhere:
        for descriptor in (1, 2):
            os.dup2(nowhere.fileno(), descriptor)
    for variable, func in mod.functions_items():
        if isinstance(func, tirx.PrimFunc):
            serial = func.with_body(tvm_ffi.structural_map(func.body, (tirx.For, _serial)))
            mod[variable] = passes.marked_if_written(serial.without_attr("target"), func)
    # Without these instructions, x86's just-in-time compiler never finishes some float16 kernels.
    features = ["+f16c"] if "f16c" in Path("/proc/cpuinfo").read_text().split() else []
    built = tvm.compile(
        mod, tvm.target.Target({"kind": "llvm", "mattr": features}), tir_pipeline=passes.PIPELINE
    )
    arrays = [
        program.case.inputs.get(index, np.zeros(arg.shape, arg.dtype))
        for index, arg in enumerate(program.case.args)
    ]
    args = [tvm.runtime.tensor(array) for array in arrays]
    if program.kind == "function":
        built[program.entry](*args)
        results = [args[index] for index in program.case.written]
    else:
        returned = relax.VirtualMachine(built, tvm.cpu())[program.entry](*args)
        results = [returned] if isinstance(returned, tvm_ffi.Tensor) else list(returned)
    np.savez(file, *[result.numpy() for result in results])


def _serial(loop: tirx.For) -> tirx.For:
    if loop.kind not in (tirx.ForKind.PARALLEL, tirx.ForKind.THREAD_BINDING):
        return loop
    return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body, step=loop.step)
