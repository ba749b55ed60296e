"""int8 and bfloat16 against float32, and against onnxruntime and OpenVINO, on this machine.

    python -m benchmarks.precision [NAME | FILE.onnx ...] [--mcpu CPU]

Each row is one `farm run`, whose variants take turns and are all verified. A model's samples are the .npz
file beside it; `benchmarks.export_trained` writes both into the `--folder`. With `--mcpu`, only our own code
is timed, compiled for that lesser processor.
"""

import os
import statistics
import tempfile

import farm
from benchmarks import models
from farm.core.lab.device import Device, Inventory
from farm.core.runs.workload import Compute, Suite, Workload
from farm.registry import Engine

NAMES = ["resnet18", "resnet50", "mobilenet_v2", "efficientnet_b0", "minilm", "distilbert"]
COLUMNS = {
    "float32, ms": lambda r: milliseconds(r, "default"),
    "int8, ms": lambda r: milliseconds(r, "default+int8"),
    "onnxruntime's": lambda r: milliseconds(r, "onnxruntime+int8"),
    "OpenVINO's": lambda r: milliseconds(r, "openvino+int8"),
    "bfloat16, ms": lambda r: milliseconds(r, "default+bfloat16"),
    "OpenVINO's bfloat16": lambda r: milliseconds(r, "openvino+bfloat16"),
    "int8 cosine": lambda r: cosine(r, "default+int8"),
    "onnxruntime's cosine": lambda r: cosine(r, "onnxruntime+int8"),
}
RATIOS = {
    "float32 over int8": ("default", ["default+int8"]),
    "int8 over the faster peer": ("default+int8", ["onnxruntime+int8", "openvino+int8"]),
    "bfloat16 over OpenVINO's": ("default+bfloat16", ["openvino+bfloat16"]),
}


def milliseconds(results, variant):
    return f"{results[variant].median_seconds * 1e3:.3g}" if variant in results else "-"


def cosine(results, variant):
    accuracy = results[variant].accuracy if variant in results else None
    return f"{accuracy.cosine:.4f}" if accuracy else "-"


def verified(fleet, suite, seconds):
    """By variant. A peer's failure is shown, and leaves its cells empty."""
    options = farm.RunOptions(sampling=farm.Sampling(precision=0.01, budget_seconds=seconds))
    results = fleet.run(suite, options=options).results
    for result in results:
        if result.status not in (farm.Status.OK, farm.Status.UNSUPPORTED):
            print(f"{result.workload}, {result.variant}: {result.status}: {result.error}")
    return {result.variant: result for result in results if result.verified}


def main():
    parser = models.parser_for(__doc__)
    parser.add_argument("--mcpu")
    options = parser.parse_args()
    options.names = options.names or NAMES
    engines = (Engine.TVM,) if options.mcpu else models.ENGINES
    computes = (Compute.FLOAT32, Compute.INT8, Compute.BFLOAT16)
    device = Device("local", target={"kind": "llvm", "mcpu": options.mcpu} if options.mcpu else None)
    ratios = {title: [] for title in RATIOS}
    print(f"| Model | {' | '.join(COLUMNS)} |\n|---|{'--:|' * len(COLUMNS)}")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FARM_HOME"] = scratch
        with farm.connect(Inventory((device,))) as fleet:
            for name, definition in models.chosen(parser, options):
                samples = hasattr(definition, "onnx") and definition.onnx.with_suffix(".npz")
                workload = Workload(
                    name, definition, samples=samples if samples and samples.exists() else None
                )
                results = verified(
                    fleet, Suite((workload,), engines=engines, computes=computes), options.seconds
                )
                print(f"| {name} | {' | '.join(cell(results) for cell in COLUMNS.values())} |", flush=True)
                times = {variant: result.median_seconds for variant, result in results.items()}
                for title, (ours, others) in RATIOS.items():
                    if ours in times and (peers := [times[each] for each in others if each in times]):
                        ratios[title].append(times[ours] / min(peers))
    for title, found in ratios.items():
        if found:
            mean = statistics.geometric_mean(found)
            print(f"{title}: geometric mean {mean:.2f}, from {min(found):.2f} to {max(found):.2f}")


if __name__ == "__main__":
    main()
