"""A PrimFunc or an IRModule that a user's Python function returns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tvm import IRModule, relax, tirx

from farm.compiler import inspection
from farm.compiler.frontend import unscheduled
from farm.compiler.program import MAIN, Program
from farm.core.artifact import Reference
from farm.core.errors import BuildFailed
from farm.core.stages import Stages
from farm.core.workload import PythonKernel, Tensor
from farm.workloads import tensors, tolerance, user_code
from farm.workloads.case import Case
from farm.workloads.tensors import Array


def load(kernel: PythonKernel, stages: Stages, with_reference: bool) -> Program:
    where = f"{kernel.python.file}: {kernel.python.function}"
    with stages("load"):
        with user_code.loaded(kernel.python) as function:
            # A TVMScript function or module is already what a function would return.
            made = function if isinstance(function, tirx.PrimFunc | IRModule) else function()
        mod, entry = _module(made, where)
        if isinstance(mod[entry], tirx.PrimFunc):
            result = _function(mod, entry, where)
            written = [result.case.args[index] for index in result.case.written]
        else:
            result = _model(mod, entry, where)
            written = _static(inspection.tensors_of(mod[MAIN].ret_ty), where)
    if not with_reference or not written:
        return result
    with stages("reference"):
        expected = _expected(kernel, result, written)
        if tensors.has_nan(expected):
            result = replace(result, case=result.case.without_signs())
            expected = _expected(kernel, result, written)
    if expected is None:
        return result
    allowed = tolerance.for_user_code(tensor.dtype for tensor in (*result.case.args, *written))
    source = "unscheduled build" if kernel.reference is None else "numpy"
    return replace(result, case=result.case.expecting(expected, Reference(source, allowed)))


def _expected(kernel: PythonKernel, made: Program, written: list[Tensor]) -> Sequence[Array] | None:
    if kernel.reference is None:
        return unscheduled.outputs(made)
    return user_code.expected(kernel.reference, list(made.case.inputs.values()), written)


def _module(made: object, where: str) -> tuple[IRModule, str]:
    if not isinstance(made, tirx.PrimFunc | IRModule):
        raise BuildFailed(f"{where} returns {type(made).__name__}; it must return a PrimFunc or an IRModule")
    mod = made.clone() if isinstance(made, IRModule) else IRModule({MAIN: made})
    functions = {variable.name_hint: function for variable, function in mod.functions_items()}
    entries = [name for name, function in functions.items() if isinstance(function, relax.Function)] or [
        *functions
    ]
    if MAIN not in entries and len(entries) != 1:
        raise BuildFailed(
            f'{where} returns the functions [{", ".join(entries)}]; name the one to time "{MAIN}"'
        )
    entry = MAIN if MAIN in entries else entries[0]
    mod[entry] = mod[entry].with_attr("global_symbol", entry)
    return mod, entry


def _function(mod: IRModule, entry: str, where: str) -> Program:
    args = _static([inspection.tensor_of(parameter.ty) for parameter in mod[entry].params], where)
    return Program(mod, Case.seeded(args, *inspection.written_arguments(mod[entry])), "function", entry)


def _model(mod: IRModule, entry: str, where: str) -> Program:
    args = _static([inspection.tensor_of(parameter.ty) for parameter in mod[entry].params], where)
    if entry != MAIN:
        mod[MAIN] = mod[entry].with_attr("global_symbol", MAIN)
        del mod[entry]
    return Program(mod, Case.seeded(args))


def _static(found: list[Tensor | None], where: str) -> list[Tensor]:
    usable = [tensor for tensor in found if tensor is not None and tensor.dtype in tensors.DTYPES]
    if len(usable) < len(found):
        raise BuildFailed(
            f"{where}: every argument and result must be a tensor with a fixed shape and a NumPy dtype; "
            "bind scalars and symbolic sizes first"
        )
    return usable
