"""The reference for a user's program that has none: its own plain, serial build on this CPU."""

from __future__ import annotations

import os
import signal
import tempfile
from pathlib import Path

import numpy as np
import tvm
import tvm_ffi
from tvm import IRModule, relax, tirx

from farm.compiler import inspection
from farm.compiler.program import Program
from farm.workloads.tensors import Array

_BASE_SECONDS = 15
_SLOWEST_FLOPS = 5e7


def outputs(program: Program) -> list[Array] | None:
    """None if it cannot run here. A kernel that crashes or hangs is then reported by the device."""
    assert program.mod is not None
    mod = relax.transform.DecomposeOpsForInference()(program.mod)
    functions = [
        func
        for func in relax.transform.LegalizeOps()(mod).functions.values()
        if isinstance(func, tirx.PrimFunc)
    ]
    if any(map(inspection.threads_cooperate, functions)):
        return None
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
            finally:
                os._exit(1)
        if os.waitpid(pid, 0)[1]:
            return None
        with np.load(file) as saved:
            return list(saved.values())


def _run(program: Program, mod: IRModule, file: Path, limit: int) -> None:
    # The default action ends the process even while it spins in native code.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(limit)
    with Path(os.devnull).open("w") as nowhere:
        for descriptor in (1, 2):
            os.dup2(nowhere.fileno(), descriptor)
    for variable, func in mod.functions_items():
        if isinstance(func, tirx.PrimFunc):
            serial = func.with_body(tvm_ffi.structural_map(func.body, (tirx.For, _serial)))
            mod[variable] = serial.without_attr("target")
    built = tvm.compile(mod, "llvm")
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
