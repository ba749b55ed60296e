"""Refuses on the controller, with the reason, what a GPU's driver would refuse with a code."""

from __future__ import annotations

from tvm import IRModule, ir, tirx

from farm.compiler import inspection
from farm.compiler.gpu import limits
from farm.core.errors import Unsupported
from farm.core.lab.device import Backend
from farm.core.lab.platform import Gpu, Platform

_OPENCL_EXTENSIONS = {"float16": "cl_khr_fp16", "float64": "cl_khr_fp64"}


def check_support(mod: IRModule, platform: Platform) -> None:
    """Looks at the module's PrimFuncs, so a Relax function's operators must have been lowered."""
    for variable, func in mod.functions_items():
        if not isinstance(func, tirx.PrimFunc) or inspection.ON_HOST in func.attrs:
            continue
        kernel = f'kernel "{variable.name_hint}"'
        if platform.gpu is not None:
            _check_types(kernel, func, platform.backend, platform.gpu)
        if inspection.is_threaded(func):
            check_limits(kernel, func, platform)


def check_limits(kernel: str, func: tirx.PrimFunc, platform: Platform) -> None:
    """For a function that its author bound to threads."""
    if excess := limits.excess(func, limits.allowed(platform)):
        where = platform.gpu.name if platform.gpu else "this target"
        raise Unsupported(
            f"{kernel} needs {excess} on {where}; make its work groups smaller, "
            "or leave its loops unbound for the farm to schedule"
        )


def _check_types(kernel: str, func: tirx.PrimFunc, backend: Backend, gpu: Gpu) -> None:
    lacking = [
        dtype for dtype, present in (("float16", gpu.float16), ("float64", gpu.float64)) if not present
    ]
    used = _types_used(func) if lacking else set()
    for dtype in lacking:
        if dtype in used:
            need = _OPENCL_EXTENSIONS[dtype] if backend is Backend.OPENCL else "compute capability 5.3"
            raise Unsupported(f"{kernel} uses {dtype}, which {gpu.name} lacks (it needs {need}); use float32")


def _types_used(func: tirx.PrimFunc) -> set[str]:
    types = [store.buffer.dtype for store in inspection.find(func.body, tirx.BufferStore)]
    types += [value.ty for value in inspection.find(func.body, (ir.TensorLoad, tirx.Cast, tirx.FloatImm))]
    # A vector's type is spelled as in float16x4.
    return {str(getattr(kind, "dtype", kind)).partition("x")[0] for kind in types}
