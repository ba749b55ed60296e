"""What a short search gains on whole models, on this machine.

    python -m benchmarks.tuning_gain [NAME | FILE.onnx ...]

Each model is tuned from no records. A new run then times the tuned and the default code interleaved, so the
ratio does not come from the measurements that chose the winners.
"""

import argparse
import os
import tempfile
from pathlib import Path

import farm
from benchmarks import models

TRIALS = 16


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--folder", type=Path, default=Path("models"))
    chosen = models.chosen(parser, parser.parse_args())
    print("| Model | Search, s | Options | Records | Default, ms | Tuned, ms | Ratio | 95% interval |")
    print(f"|---|{'--:|' * 7}")
    with tempfile.TemporaryDirectory() as home:
        os.environ["FARM_HOME"] = home
        with farm.connect() as fleet:
            for name, definition in chosen:
                workload = farm.Workload(name, definition)
                (tuning,) = farm.tune(fleet, workload, trials=TRIALS)
                sampling = farm.Sampling(precision=0.01, budget_seconds=25)
                run = fleet.run(
                    workload, schedules=["default", "tuned"], options=farm.RunOptions(sampling=sampling)
                )
                (pair,) = farm.results.compare_variants(run, "default").pairs
                times = " | ".join(f"{result.median_seconds * 1e3:.3g}" for result in run.results)
                records = sum(kernel.uses_record for kernel in tuning.kernels)
                print(
                    f"| {name} | {tuning.seconds:.0f} | {tuning.options} | {records} | {times} | "
                    f"{pair.ratio:.2f} | {pair.interval[0]:.2f} to {pair.interval[1]:.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
