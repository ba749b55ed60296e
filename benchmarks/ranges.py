"""One build for a range of sizes, against the builds for single sizes and against the other engines.

    python -m benchmarks.ranges [NAME ...]

Every variant is exported for this machine and called through its `farm_model.py`, in turns, since a run
times only three sizes of a range. The other engines run the same open model.
`benchmarks.export_models --open` fills the `--folder`, and MiniLM is downloaded.
"""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

import farm
from benchmarks import models
from farm import Network, OnnxModel, SizeRange, Workload
from farm.exporting.farm_model import Model
from farm.workloads import networks

TOKENS, PIXELS = (8, 21, 64, 150, 256), (64, 104, 160, 224, 320)
ROUNDS = 5
REST_SECONDS = 0.1
"""An engine's threads spin for a while after its last call."""


def resnet18(scratch):
    model = networks.model(Network("resnet18"))
    for size, name in zip(
        model.graph.input[0].type.tensor_type.shape.dim[2:], ("height", "width"), strict=True
    ):
        size.dim_param = name
    onnx.save(model, scratch / "resnet18.onnx")
    return scratch / "resnet18.onnx"


def cases(folder, scratch):
    """By name, a function that gives the file, then its open dimensions and their sizes."""
    return {
        "minilm": (lambda: models.minilm().onnx, ["sequence_length"], TOKENS),
        "distilbert": (lambda: folder.absolute() / "open/distilbert.onnx", ["tokens"], TOKENS),
        "resnet18": (lambda: resnet18(scratch), ["height", "width"], PIXELS),
        "unet": (lambda: folder.absolute() / "open/unet.onnx", ["height", "width"], PIXELS),
    }


def exported(file, names, size, scratch, engine="tvm"):
    batch = {"batch_size": 1} if "sequence_length" in names else {}
    workload = Workload(file.stem, OnnxModel(file, batch | dict.fromkeys(names, size)))
    folder = tempfile.mkdtemp(dir=scratch)
    farm.export(workload, farm.Device("local"), folder, engine=engine)
    return Model(folder)


def inputs_of(file, names, size):
    generator, arrays = np.random.default_rng(size), {}
    for each in onnx.load(file, load_external_data=False).graph.input:
        kind = each.type.tensor_type
        shape = [size if axis.dim_param in names else axis.dim_value or 1 for axis in kind.shape.dim]
        is_image = kind.elem_type == onnx.TensorProto.FLOAT
        arrays[each.name] = generator.random(shape, "float32") if is_image else np.ones(shape, "int64")
    return arrays


def timed(variants, arrays, seconds):
    """Return each one's median time, once their outputs agree."""
    *outputs, wanted = (next(iter(each.run(arrays).values())) for each in reversed(variants))
    for got in outputs:
        np.testing.assert_allclose(got, wanted, atol=1e-3 * np.abs(wanted).max())
    times = [[] for _ in variants]
    for _ in range(ROUNDS):
        for variant, own in zip(variants, times, strict=True):
            time.sleep(REST_SECONDS)
            variant.run(arrays)
            end = time.perf_counter() + seconds / ROUNDS
            while (start := time.perf_counter()) < end:
                variant.run(arrays)
                own.append(time.perf_counter() - start)
    return list(map(statistics.median, times))


def main():
    parser = models.parser_for(__doc__)
    parser.set_defaults(seconds=0.5)
    options, ratios = parser.parse_args(), []
    print(
        "| Model | Size | Range, ms | Fixed, ms | onnxruntime, ms | OpenVINO, ms | ÷ fixed | ÷ the faster |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        known = cases(options.folder, Path(scratch))
        for name in options.names or known:
            made, names, sizes = known[name]
            file, whole = made(), SizeRange(sizes[0], sizes[-1])
            ours, *peers = (exported(file, names, whole, scratch, engine) for engine in models.ENGINES)
            for size in sizes:
                with exported(file, names, size, scratch) as fixed:
                    times = timed([ours, fixed, *peers], inputs_of(file, names, size), options.seconds)
                ratios.append((times[0] / times[1], times[0] / min(times[2:])))
                cells = [*(f"{each * 1e3:.3g}" for each in times), *(f"{each:.2f}" for each in ratios[-1])]
                print(f"| {name} | {size} | {' | '.join(cells)} |", flush=True)
            for each in (ours, *peers):
                each.close()
    models.print_summaries(ratios, 5)


if __name__ == "__main__":
    main()
