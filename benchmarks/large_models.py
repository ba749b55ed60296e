"""The memory that a large model needs: in its build, and on the device.

    python benchmarks/large_models.py [--megabytes 250 2500] [--dtype float32]

The model is a chain of ten matrix products. Up to 2 GB its weights are inside the ONNX file.
"""

from __future__ import annotations

import argparse
import math
import multiprocessing
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx

import farm

LAYERS = 10
_MOST_INSIDE_MB = 2000


def write(path: Path, megabytes: int, dtype: str) -> int:
    """Write the model, and return the size of its weights."""
    width = int(math.sqrt(megabytes * 1e6 / LAYERS / np.dtype(dtype).itemsize)) // 16 * 16
    generator, kind = np.random.default_rng(), onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    ends = ([onnx.helper.make_tensor_value_info(f"x{n}", kind, (1, width))] for n in (0, LAYERS))
    graph = onnx.helper.make_graph([], "chain", *ends)
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8)
    for n in range(LAYERS):
        weights = ((generator.random((width, width), np.float32) - 0.5) * (12 / width) ** 0.5).astype(dtype)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, f"w{n}"))
        model.graph.node.append(onnx.helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"x{n + 1}"]))
    onnx.save(model, path, save_as_external_data=megabytes > _MOST_INSIDE_MB)
    return LAYERS * width**2 * np.dtype(dtype).itemsize


def build_peak(path: Path) -> int:
    """Build it in this process, and return the most that was resident, mapped files included."""
    from farm.compiler.targets import resolve
    from farm.core.runs.artifact import BuildRequest
    from farm.core.runs.variant import Variant
    from farm.engines.build import build

    build(BuildRequest(farm.Workload("chain", farm.OnnxModel(path)), Variant(), resolve("llvm", None)))
    (line,) = (each for each in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in each)
    return max(int(line.split()[1]), resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss) * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[250, 2500])
    parser.add_argument("--dtype", choices=["float32", "float16"], default="float32")
    asked, fresh = parser.parse_args(), multiprocessing.get_context("spawn")
    for megabytes in asked.megabytes:
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, fresh, max_tasks_per_child=1) as pool,
        ):
            path = Path(folder, "chain.onnx")
            size = pool.submit(write, path, megabytes, asked.dtype).result()
            built = pool.submit(build_peak, path).result()
            print(f"{size / 1e6:,.0f} MB: the build took {built / 1e6:,.0f} MB", end="", flush=True)
            with farm.connect() as fleet:
                options = farm.RunOptions(sampling=farm.Sampling(min_processes=1, max_processes=1))
                (result,) = fleet.run(path, options=options).results
        if not result.verified:
            raise SystemExit(f"{result.status}: {result.error}")
        held = result.processes[0].peak_memory_bytes
        print(f", the device {held / 1e6:,.0f} MB ({held / size:.2f} times the weights)")


if __name__ == "__main__":
    main()
