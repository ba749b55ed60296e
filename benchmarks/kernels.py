"""The default CPU schedule of single operators against OpenBLAS, on this machine's cores.

    python benchmarks/kernels.py [--threads N] [--rounds N] [CASE ...]

Both sides run in this process, in alternating rounds, with the same threads. Ours is verified first.
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import threadpoolctl
import tvm
from tvm import relax

from farm.compiler.targets import resolve
from farm.core.runs.artifact import EXPECTED, LIBRARY, BuildRequest, weight_file
from farm.core.runs.variant import Variant
from farm.core.runs.workload import Conv2d, Definition, Matmul, Workload
from farm.engines.build import build
from farm.workloads import operators, tensors

Call = Callable[[], object]

# Thread pools spin for a while after their last task, which would take cores from the other side.
SETTLE_SECONDS = 0.2
ROUND_SECONDS = 0.25


CASES = {
    "matmul": Matmul("matmul", 2048, 2048, 2048),
    "dense": Matmul("dense", 2048, 2048, 2048),
    "winograd": Conv2d(algorithm="winograd"),
}


def ours(definition: Definition) -> Call:
    artifact = build(BuildRequest(Workload("benchmark", definition), Variant(), resolve("llvm", None)))
    tvm.get_global_func("vm.builtin.tensor_cache.clear")()
    tvm.get_global_func("vm.builtin.tensor_cache.load")(
        str(artifact.folder), tvm.cpu().dlpack_device_type(), 0
    )
    for number, tensor in artifact.mapped.items():
        values = np.fromfile(artifact.folder / weight_file(number), tensor.dtype).reshape(tensor.shape)
        tvm.get_global_func("vm.builtin.tensor_cache.update")(f"p_{number}", tvm.runtime.tensor(values))
    cached = tvm.get_global_func("vm.builtin.tensor_cache.get")
    args = [cached(f"in_{index}") for index in range(len(artifact.args))]
    if artifact.weights:
        args.append(tvm.runtime.convert([cached(f"p_{index}") for index in range(artifact.weights)]))
    machine = relax.VirtualMachine(tvm.runtime.load_module(str(artifact.folder / LIBRARY)), tvm.cpu())
    main = machine[artifact.entry]
    returned = main(*args)
    with np.load(artifact.folder / EXPECTED) as expected:
        outputs = [returned] if hasattr(returned, "numpy") else returned
        for got, wanted in zip(outputs, expected.values(), strict=True):
            allowed = artifact.reference.tolerance
            rms = np.sqrt(np.mean(np.square(wanted, dtype=np.float64)))
            np.testing.assert_allclose(got.numpy(), wanted, rtol=allowed, atol=allowed * rms)
    return lambda alive=machine: main(*args)


def peer(definition: Matmul | Conv2d) -> tuple[str, Call]:
    if isinstance(definition, Conv2d):
        return "our direct", ours(replace(definition, algorithm="direct"))
    a, b = tensors.random_arrays(operators.operands(definition))
    result = np.empty(operators.output(definition).shape, definition.dtype)
    return "OpenBLAS", lambda: np.matmul(a, b.T if definition.op == "dense" else b, out=result)


def interleave(calls: list[Call], rounds: int) -> list[list[float]]:
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, seconds in zip(calls, samples, strict=True):
            time.sleep(SETTLE_SECONDS)
            call()
            end = time.perf_counter() + ROUND_SECONDS
            while (start := time.perf_counter()) < end:
                call()
                seconds.append(time.perf_counter() - start)
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    if unknown := [name for name in options.cases if name not in CASES]:
        parser.error(f"no such case: {', '.join(unknown)}")
    if forced := [name for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE") if name in os.environ]:
        sys.exit(
            f"{' and '.join(forced)} would hold OpenBLAS back; run this under `env -u {' -u '.join(forced)}`"
        )
    os.environ["TVM_NUM_THREADS"] = str(options.threads)
    threadpoolctl.threadpool_limits(options.threads)

    print(f"{resolve('llvm', None).target['mcpu']}, {options.threads} threads, {options.rounds} rounds\n")
    print("| Workload | Ours, ms | Peer | Peer, ms | Ratio of medians | Ratio of minima |")
    print("|---|--:|---|--:|--:|--:|")
    for name in options.cases:
        definition = CASES[name]
        peer_name, peer_call = peer(definition)
        mine, theirs = interleave([ours(definition), peer_call], options.rounds)
        medians = statistics.median(mine), statistics.median(theirs)
        ratio = medians[0] / medians[1]
        print(
            f"| {name} | {medians[0] * 1e3:.2f} | {peer_name} | {medians[1] * 1e3:.2f} "
            f"| {ratio:.2f} | {min(mine) / min(theirs):.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
