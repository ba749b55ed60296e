"""The rewrites of a quantised graph, in order."""

from __future__ import annotations

from functools import partial

from tvm import IRModule, relax

from farm.compiler import inspection, rewrite
from farm.compiler.quantized import conversions, products
from farm.compiler.quantized.operands import BYTES
from farm.compiler.quantized.placement import Placement
from farm.core.lab.device import Backend
from farm.core.lab.platform import Platform


def lower(mod: IRModule, platform: Platform) -> IRModule:
    if not _reads_bytes(mod):
        return mod
    # x86 multiplies unsigned bytes by signed ones; the others want both signed.
    dtype = "uint8" if (platform.backend, platform.arch) == (Backend.CPU, "x86_64") else "int8"
    mod = rewrite.apply(mod, Placement(dtype))
    mod = rewrite.apply(mod, partial(products.in_integers, Placement(dtype)))
    return rewrite.apply(mod, rewrite.first_of(conversions.expand, rewrite.fold_layouts))


def _reads_bytes(mod: IRModule) -> bool:
    graphs = [function for function in mod.functions.values() if isinstance(function, relax.Function)]
    return any(
        (name := inspection.operator_name(call)) in ("relax.quantize", "relax.dequantize")
        or (name == "relax.astype" and str(call.args[0].ty.dtype) in BYTES)
        for graph in graphs
        for call in inspection.calls(graph)
    )
