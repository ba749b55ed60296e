"""TVM's default code against LiteRT, on TFLite files, on this machine.

    python -m benchmarks.tflite MODEL.tflite ... [--threads N]

Each file gets one run, whose processes alternate between the two engines. LiteRT uses XNNPACK.
"""

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path

import farm


def compare(fleet, file, options):
    sampling = farm.Sampling(min_processes=options.processes, max_processes=options.processes)
    run = fleet.run(
        file, engines=["tvm", "litert"], threads=[options.threads], options=farm.RunOptions(sampling=sampling)
    )
    for result in run.results:
        if not result.verified:
            sys.exit(f"{file}, {result.variant}: {result.status}: {result.error}")
    ours, theirs = (result.median_seconds * 1e3 for result in run.results)
    print(f"| {Path(file).stem} | {ours:.3g} | {theirs:.3g} | {ours / theirs:.2f} |", flush=True)
    return ours / theirs


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--processes", type=int, default=7)
    options = parser.parse_args()
    print("| File | Ours, ms | LiteRT, ms | Ratio |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FARM_HOME"] = scratch
        with farm.connect() as fleet:
            ratios = [compare(fleet, file, options) for file in options.files]
    print(f"| Geometric mean | | | {statistics.geometric_mean(ratios):.2f} |")
    print(f"| Largest | | | {max(ratios):.2f} |")


if __name__ == "__main__":
    main()
