"""How often the gate is wrong on this machine, through the whole farm with its default sampling.

    python -m benchmarks.calibration [GATES]

The device is not `exclusive`, so whatever else this machine does is part of the noise. A kernel is kept by a
labelled run. Each gate then sets against it, with a limit of 3%, either another artifact of the same work,
or in every fifth round also one that does 5% more. The same timings are also compared with the labelled run's
own, as separate runs.
"""

import os
import statistics
import sys
import tempfile
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import farm
from farm.results import compare, compare_kept, judge
from tests.support import lab

LIMIT_PERCENT = 3
CHANGES = {"The same work": "same_work", "5% more work": "more_work"}


def main():
    count = int(sys.argv[1]) if sys.argv[1:] else 100
    outcomes, seconds = defaultdict(Counter), defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FARM_HOME"] = scratch
        here = {"local": True, "workdir": scratch, "exclusive": False}

        def suite(function):
            return lab.write(Path(scratch, "suite.yaml"), workloads={"kernel": lab.kernel(function)})

        with farm.connect(lab.write(Path(scratch, "lab.yaml"), devices={"here": here})) as fleet:
            main_run = fleet.run(suite("work"), label="main")
            for number in range(count):
                for change, function in list(CHANGES.items())[: 1 if number % 5 else 2]:
                    run = fleet.run(suite(function), against="main", fail_on_regression=LIMIT_PERCENT)
                    assert run.ok, [(result.status, result.error) for result in run.results]
                    together, apart = compare_kept(run), compare(main_run, replace(run, against=None))
                    outcome = judge(together, LIMIT_PERCENT).outcome
                    outcomes[change, "--against"][outcome] += 1
                    outcomes[change, "separate runs"][judge(apart, LIMIT_PERCENT).outcome] += 1
                    seconds[change].append(sum(p.device_seconds for r in run.results for p in r.processes))
                    (pair,) = together.pairs
                    figures = (pair.ratio, *pair.interval, seconds[change][-1])
                    print(number + 1, change, outcome, *(f"{x:.3f}" for x in figures), file=sys.stderr)
    print("| Change | Gate | Failed | Undecided | Passed |\n|---|---|---|---|---|")
    for (change, how), found in outcomes.items():
        print(f"| {change} | {how} | {found['failed']} | {found['undecided']} | {found['passed']} |")
    for change, spent in seconds.items():
        print(f"{change}: on the device for {statistics.median(spent):.1f} s, at most {max(spent):.1f} s")


if __name__ == "__main__":
    main()
