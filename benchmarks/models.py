"""The default CPU schedule against the faster of onnxruntime and OpenVINO, in float32.

    python -m benchmarks.models FOLDER [NAME ...]     whole models; `benchmarks.export_models` fills FOLDER
    python -m benchmarks.models --odd-shapes COUNT    seeded convolutions and products of unusual shapes

All sides run in this process, in alternating rounds, with the same threads. Ours is verified first.
Install OpenVINO with `pip install --no-deps openvino`: its one other dependency uploads telemetry.
"""

import argparse
import os
import statistics
import sys
import tempfile
from importlib import util
from pathlib import Path

import onnx

from benchmarks import kernels, odd_shapes
from farm.compiler.targets import resolve
from farm.core.workload import OnnxModel
from farm.workloads import onnx_runtime

LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"
PACKAGED = {"shufflenet": "shufflenet", "alexnet": "bvlc_alexnet", "inception_v1": "inception_v1"}


def models(folder):
    found = {
        name: lambda file=file: OnnxModel(LIGHT / f"light_{file}.onnx") for name, file in PACKAGED.items()
    }
    found["minilm"] = kernels.minilm
    return found | {
        file.stem: lambda file=file: OnnxModel(file.absolute()) for file in sorted(folder.glob("*.onnx"))
    }


def peers(definition, threads):
    import openvino

    model, inputs = kernels.prepared(definition)
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    settings |= {"INFERENCE_NUM_THREADS": threads, "ENABLE_HYPER_THREADING": True}
    with tempfile.TemporaryDirectory() as scratch:
        path = onnx_runtime.save(model, Path(scratch))
        session = onnx_runtime.session(path, threads)
        request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    request.infer(inputs)
    return [lambda: session.run(None, inputs), lambda: request.infer(share_outputs=True)]


def compare(cases, options):
    print("| Workload | Ours, ms | onnxruntime, ms | OpenVINO, ms | Ratio to onnxruntime | To the faster |")
    print("|---|--:|--:|--:|--:|--:|")
    ratios = []
    for name, definition in cases:
        calls = [kernels.ours(definition), *peers(definition, options.threads)]
        ours, *others = map(statistics.median, kernels.interleave(calls, options.rounds))
        ratios.append((ours / others[0], ours / min(others)))
        times = (f"{seconds * 1e3:.3g}" for seconds in (ours, *others))
        print(f"| {name} | {' | '.join(times)} | {ratios[-1][0]:.2f} | {ratios[-1][1]:.2f} |", flush=True)
    for title, summary in (("Geometric mean", statistics.geometric_mean), ("Largest", max)):
        print(
            f"| {title} | | | | {' | '.join(f'{summary(each):.2f}' for each in zip(*ratios, strict=True))} |"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("models"))
    parser.add_argument("names", nargs="*")
    parser.add_argument("--odd-shapes", type=int, metavar="COUNT")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if util.find_spec("openvino_telemetry") or not util.find_spec("openvino"):
        sys.exit("run `pip install --no-deps openvino`, and uninstall openvino-telemetry")
    known = models(options.folder)
    if unknown := set(options.names) - set(known):
        parser.error(f"no such model: {', '.join(unknown)}")
    os.environ["TVM_NUM_THREADS"] = str(options.threads)
    print(f"{resolve('llvm', None).target['mcpu']}, {options.threads} threads, {options.rounds} rounds\n")
    with tempfile.TemporaryDirectory() as scratch:
        if options.odd_shapes:
            compare(odd_shapes.cases(options.odd_shapes, options.seed, Path(scratch)), options)
        else:
            compare(((name, known[name]()) for name in options.names or known), options)


if __name__ == "__main__":
    main()
