"""How long a network takes from an ONNX file to a linked artifact, with an empty artifact cache.

    python benchmarks/compile_time.py [--repeats N] [NETWORK | FILE.onnx ...]

The times include running onnxruntime for the reference outputs. They leave out importing TVM and the linker's
set-up for an architecture, which a farm pays once.
"""

from __future__ import annotations

import argparse
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import onnx

from farm import OnnxModel
from farm.compiler.targets import resolve
from farm.core.runs.artifact import BuildRequest
from farm.core.runs.variant import Variant
from farm.core.runs.workload import NETWORKS, Definition, Matmul, Network, Workload
from farm.engines.build import build
from farm.workloads import networks


def cold_build(definition: Definition) -> dict[str, float]:
    start = time.perf_counter()
    artifact = build(BuildRequest(Workload("benchmark", definition), Variant(), resolve("llvm", None)))
    seconds = {**artifact.build_seconds, "total": time.perf_counter() - start}
    shutil.rmtree(artifact.folder)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("networks", nargs="*", default=["resnet101"], help=", ".join(NETWORKS))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if unknown := {name for name in options.networks if not name.endswith(".onnx")} - set(NETWORKS):
        parser.error(f"no such network: {', '.join(sorted(unknown))}")

    print("| Network | Stage | Median, s |\n|---|---|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FARM_CACHE"] = scratch
        cold_build(Matmul())
        for name in options.networks:
            file = Path(scratch, f"{name}.onnx") if name in NETWORKS else Path(name).resolve()
            if name in NETWORKS:
                onnx.save(networks.model(Network(name)), file)
            builds = [cold_build(OnnxModel(file)) for _ in range(options.repeats)]
            for stage in builds[0]:
                seconds = statistics.median(times[stage] for times in builds)
                print(f"| {name} | {stage} | {seconds:.2f} |", flush=True)


if __name__ == "__main__":
    main()
