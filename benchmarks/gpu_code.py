"""How well the CUDA code of whole models is shaped for four generations of GPU. It needs no GPU.

    python -m benchmarks.gpu_code [--dtype float16] [MODEL ...]

It exits with 1 if an operator is on a fall-back rule or spills, or if one with 1% of its model's arithmetic
leaves a multiprocessor without a block or loads more than one value for 8 multiply-adds. Depthwise
convolutions and matrix-vector products cannot reuse what they load, and are exempt from the last.
"""

import argparse
import math
import sys
from dataclasses import replace

from benchmarks.models import minilm
from farm.compiler.explain import explain
from farm.compiler.gpu import sums
from farm.compiler.gpu.launches import NOTABLE_SHARE
from farm.compiler.gpu.tiles import MULTIPLY_ADDS_PER_LOAD
from farm.compiler.pipeline import fused_kernels
from farm.compiler.targets import resolve
from farm.core.runs.artifact import BuildRequest
from farm.core.runs.variant import Variant
from farm.core.runs.workload import Network, Workload

MODELS = ("resnet18", "resnet50", "mobilenet_v2", "minilm")
ARCHITECTURES = ("sm_72", "sm_87", "sm_89", "sm_90")
EXEMPT = ("gpu-depthwise", "gpu-gemv")


def multiply_adds(func, kernel):
    """Without the operators that are fused after the product."""
    whole = sums.read(func)
    return whole.spatial.size * whole.reduced.size if whole else kernel.flops / 2


def judge(workload, arch):
    """A row of the table, and the misses."""
    platform = resolve({"kind": "cuda", "arch": arch}, None)
    found = explain(BuildRequest(workload, Variant(), platform))
    functions = fused_kernels(workload, platform)
    total = sum(kernel.flops * kernel.calls for kernel in found.kernels)
    misses = [f"{kernel.name} is {kernel.rule}" for kernel in found.kernels if kernel.concern]
    fallbacks = len(misses)
    spilling = [f"{launch.name} spills" for launch in found.launches if launch.spill_bytes != 0]
    blocks, reuse = {}, {}
    for kernel in found.kernels:
        if kernel.flops * kernel.calls >= NOTABLE_SHARE * total:
            own = [launch for launch in found.launches if launch.operator == kernel.name]
            blocks[kernel.name] = math.prod(max(own, key=lambda launch: launch.global_loads).grid)
            if kernel.rule not in EXEMPT:
                work = multiply_adds(functions[kernel.name][0], kernel)
                reuse[kernel.name] = work / sum(launch.global_loads for launch in own)
    misses += spilling
    misses += [
        f"{name} has {count} blocks" for name, count in blocks.items() if count < found.multiprocessors
    ]
    misses += [
        f"{name} does {x:.1f} multiply-adds a load" for name, x in reuse.items() if x < MULTIPLY_ADDS_PER_LOAD
    ]
    figures = (
        len(found.launches),
        fallbacks,
        len(spilling),
        min(blocks.values()),
        f"{min(reuse.values()):.1f}",
    )
    return (workload.name, arch, found.multiprocessors, *figures), misses


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--dtype", default="float32", help="of the built-in networks")
    options = parser.parse_args()
    print("| Model | GPU | Multiprocessors | Kernels | Fall-backs | Spills | Fewest blocks | Least reuse |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    missed = []
    for name in options.models:
        definition = minilm() if name == "minilm" else replace(Network(name), dtype=options.dtype)
        for arch in ARCHITECTURES:
            row, misses = judge(Workload(name, definition), arch)
            print("|", " | ".join(map(str, row)), "|", flush=True)
            missed += [f"{name} on {arch}: {miss}" for miss in misses]
    sys.exit("\n".join(missed) or 0)


if __name__ == "__main__":
    main()
