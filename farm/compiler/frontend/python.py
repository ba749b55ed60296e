"""A PrimFunc or an IRModule that a user's Python function returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tvm import IRModule, relax, tirx

from farm.compiler import inspection
from farm.compiler.program import MAIN, Program
from farm.core.errors import BuildFailed
from farm.core.runs.workload import PythonKernel, Tensor, UserFunction
from farm.workloads import references, tensors
from farm.workloads.case import Case
from farm.workloads.check import check_in_place
from farm.workloads.user_code import UserCode


def evaluate(
    kernel: PythonKernel, in_place: tuple[int, ...], code: UserCode, params: Mapping[str, object]
) -> Program:
    """Calls the user's functions, and nothing else."""
    where = f"{kernel.python.file}: {kernel.python.function}"
    with code.function(kernel.python) as function:
        # A TVMScript function or module is already what a function would return.
        is_made = isinstance(function, tirx.PrimFunc | IRModule)
        if is_made and params:
            raise TypeError("it is no Python function, so it takes no `params`")
        made = function if is_made else function(**params)
    mod, entry = _module(made, where)
    args = _static([inspection.tensor_of(parameter.ty) for parameter in mod[entry].params], where)
    check_in_place(in_place, len(args))
    if isinstance(mod[entry], tirx.PrimFunc):
        return Program(
            mod, _function_case(mod[entry], args, kernel.reference, in_place, code), "function", entry
        )
    if entry != MAIN:
        mod[MAIN] = mod[entry].with_attr("global_symbol", MAIN)
        del mod[entry]
    case, results = (
        Case.seeded(args, updated=in_place),
        _static(inspection.tensors_of(mod[MAIN].ret_ty), where),
    )
    if kernel.reference and results:
        case = references.with_numpy_reference(case, kernel.reference, code, results)
    return Program(mod, case)


def _function_case(
    func: tirx.PrimFunc,
    args: list[Tensor],
    reference: UserFunction | None,
    in_place: tuple[int, ...],
    code: UserCode,
) -> Case:
    fresh, changed = inspection.written_arguments(func)
    if not fresh and not changed:
        return references.opaque_case(args, reference, in_place, code)
    outputs = tuple(index for index in fresh if index not in in_place)
    case = Case.seeded(args, outputs, tuple(sorted({*changed, *in_place})))
    # Writing to an input needs no declaration where it is the only result, or the reference returns it.
    if case.updated != in_place and (outputs or in_place):
        returned = len(code.arrays(reference, case.inputs.values())) if reference else 0
        case = case if returned == len(case.written) else replace(case, updated=in_place)
    if reference is None:
        return case
    return references.with_numpy_reference(case, reference, code, [args[index] for index in case.written])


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


def _static(found: list[Tensor | None], where: str) -> list[Tensor]:
    usable = [tensor for tensor in found if tensor is not None and tensor.dtype in tensors.DTYPES]
    if len(usable) < len(found):
        raise BuildFailed(
            f"{where}: every argument and result must be a tensor with a fixed shape and a NumPy dtype; "
            "bind scalars and symbolic sizes first"
        )
    return usable
