"""What a workload's Python functions return. Builds are cached by that, not by where they looked for it."""

from __future__ import annotations

import hashlib
import pickle
import tempfile
from dataclasses import replace
from pathlib import Path

import tvm_ffi

from farm.compiler.frontend import python
from farm.compiler.program import Program
from farm.core.errors import BuildFailed
from farm.core.runs.bundle import is_whole, store_copy
from farm.core.runs.stages import Stages
from farm.core.runs.workload import Library, PythonKernel, Snapshot, Workload
from farm.workloads import references
from farm.workloads.user_code import UserCode


def program_of(workload: Workload, stages: Stages) -> Program:
    """From its snapshot, where that has it."""
    definition, snapshot = workload.definition, workload.snapshot
    with stages("load"):
        if snapshot and snapshot.evaluation:
            if not is_whole(file := snapshot.folder / snapshot.evaluation):
                raise BuildFailed(
                    "what its functions returned has left the cache since the run began; run again"
                )
            saved: Program = pickle.loads(file.read_bytes())
            return replace(saved, case=saved.case.seeded_again())
        if isinstance(definition, PythonKernel):
            return python.evaluate(definition, workload.in_place, UserCode(), workload.params)
        assert isinstance(definition, Library)
        case = references.opaque_case(definition.args, definition.reference, workload.in_place, UserCode())
        return Program(None, case, "function", definition.function)


def added_to(snapshot: Snapshot, workload: Workload) -> Snapshot:
    program = program_of(replace(workload, snapshot=None), Stages())
    program = replace(program, case=replace(program.case, inputs={}))
    with tempfile.NamedTemporaryFile() as file:
        pickle.dump(program, file)
        file.flush()
        return replace(
            snapshot,
            evaluation=store_copy(snapshot.folder, Path(file.name)),
            evaluation_digest=_digest(program),
        )


def _description(program: Program) -> str:
    """Stored plans hold the digest of this text, and resume only if it is the same, so it must not change."""
    case, reference = program.case, None
    if case.reference:
        reference = (
            f"Reference(source={case.reference.source!r}, tolerance={case.reference.tolerance!r}, "
            "least_cosine=None, is_network=False, labels=(), more=False, noise=(), samples=0, "
            "from_float=False, least_accuracy=None)"
        )
    args = [f"Tensor(shape={arg.shape!r}, dtype={arg.dtype!r})" for arg in case.args]
    return (
        f"({program.kind!r}, {program.entry!r}, Case(args=({', '.join(args)}{',' * (len(args) == 1)}), "
        f"inputs={{}}, outputs={case.outputs!r}, updated={case.updated!r}, expected=None, "
        f"reference={reference}, warnings={case.warnings!r}, reference_failure={case.reference_failure!r}, "
        f"model=None, unsigned={case.unsigned}, samples=(), sample_outputs=()))"
    )


def _digest(program: Program) -> str:
    digest = hashlib.sha256(_description(program).encode())
    if program.mod is not None:
        # The text lacks the values of large constants, and the structural hash lacks names.
        digest.update(f"{tvm_ffi.structural_hash(program.mod)} {program.mod.script()}".encode())
    for array in program.case.expected or ():
        digest.update(array.tobytes())
    return digest.hexdigest()[:32]
