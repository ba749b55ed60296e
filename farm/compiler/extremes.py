"""Makes the maximum and the minimum of floats keep NaN, as NumPy's and PyTorch's do, on every back end.

TVM's drop it or keep it by the order of the operands and by the device. They are replaced after lowering,
when no schedule needs to recognise them any more, and the sums across a GPU's threads have been written out.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable

import tvm
import tvm_ffi
from tvm import IRModule, ir, tirx

from farm.compiler import inspection
from farm.compiler.cpu import functions
from farm.compiler.statements import Expr

AS_WRITTEN = "farm.as_written"
"""The attribute of a function that its author scheduled, which gets the very code that TVM makes of it."""


@tvm.transform.module_pass(opt_level=0, name="farm.KeepNaN")
def keep_nan(mod: IRModule, context: tvm.transform.PassContext) -> IRModule:
    found = {variable.name_hint: func for variable, func in mod.functions_items()}
    spared = {name for name, func in found.items() if AS_WRITTEN in func.attrs}
    mod = mod.clone()
    for name, func in found.items():
        # TVM has split a GPU's kernels from their function, and named them after it.
        is_spared = name in spared or re.sub(r"_kernel(_\d+)?$", "", name) in spared
        if not is_spared and any(map(_is_float, inspection.find(func.body, (tirx.Max, tirx.Min)))):
            replace = functools.partial(_with_nan, func.attrs["target"].kind.name == "llvm")
            body = tvm_ffi.structural_map(func.body, (tirx.Cast, _saturated))
            body = tvm_ffi.structural_map(body, ((tirx.Max, tirx.Min), replace))
            mod[name] = functions.store_named_values(func.with_body(body))
    return mod


def _with_nan(is_cpu: bool, extreme: tirx.Max | tirx.Min) -> Expr:
    if not _is_float(extreme):
        return extreme
    beats = tirx.GT if isinstance(extreme, tirx.Max) else tirx.LT

    def better(first: Expr, second: Expr) -> Expr:
        """This is one instruction on x86. It gives `second` if either is NaN."""
        return tirx.Select(beats(first, second), first, second)

    for limit, value in ((extreme.b, extreme.a), (extreme.a, extreme.b)):
        if _is_number(limit):
            return _named(value, functools.partial(better, limit))

    def either(a: Expr, b: Expr) -> Expr:
        kind = str(a.ty.dtype)
        if not is_cpu or not kind.startswith("float32"):
            return tirx.Select(tirx.isnan(a), a, better(a, b))
        # A float with all its bits set is NaN. Of a second choice, LLVM would make a slow blend.
        bits = kind.replace("float", "int")
        mask = -tirx.isnan(a).astype(bits)
        return tirx.reinterpret(kind, tirx.reinterpret(bits, better(a, b)) | mask)

    return _named(extreme.a, lambda a: _named(extreme.b, lambda b: either(a, b)))


def _saturated(cast: tirx.Cast) -> Expr:
    """No integer stands for NaN, so a value that is clipped for a cast to one takes its lower limit."""
    if _is_float(cast) or not _is_float(cast.value):
        return cast

    def dropping_nan(value: Expr) -> Expr:
        if isinstance(value, tirx.Min):
            return tirx.Min(dropping_nan(value.a), value.b)
        if isinstance(value, tirx.Max) and _is_number(value.b):
            return _named(value.a, lambda x: tirx.Select(tirx.GT(x, value.b), x, value.b))
        return value

    return tirx.Cast(str(cast.ty.dtype), dropping_nan(cast.value))


def _named(value: Expr, body: Callable[..., Expr]) -> Expr:
    """Name a value, so that the expression does not grow with each use of it."""
    if isinstance(value, ir.Var | ir.TensorLoad):
        return body(value)
    name = tirx.Var("x", value.ty)
    return tirx.Let(name, value, body(name))


def _is_float(value: Expr) -> bool:
    return "float" in str(value.ty.dtype)


def _is_number(value: Expr) -> bool:
    """Return whether it is a constant other than NaN."""
    value = value.value if isinstance(value, tirx.Broadcast) else value
    return isinstance(value, tirx.FloatImm) and not math.isnan(value.value)
