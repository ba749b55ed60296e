"""Platforms as probing would find them, for tests that only compile."""

import dataclasses

from farm.compiler.targets import resolve
from farm.core.lab.platform import Gpu

GIB = 2**30
MALI_G52 = Gpu("Mali-G52 r1p0", 4 * GIB, GIB, 384, 32768, float16=True, float64=False)
ORIN = Gpu("Orin", 8 * GIB, 8 * GIB, 1024, 163 * 1024, True, driver="12.2", compute_capability=(8, 7))


def platform(target, gpu, **changes):
    return dataclasses.replace(resolve(target, None), gpu=dataclasses.replace(gpu, **changes))


def cuda(arch, host="x86_64", **changes):
    """The GPU is of that architecture, unless `changes` say otherwise."""
    target = {"kind": "cuda", "arch": arch, "host": {"kind": "llvm", "mtriple": f"{host}-linux-gnu"}}
    capability = divmod(int(arch.removeprefix("sm_").rstrip("a")), 10)
    return platform(target, ORIN, **({"compute_capability": capability} | changes))
