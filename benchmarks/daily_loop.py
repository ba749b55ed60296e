"""How long the commands of an edit-and-run loop take, from start to exit.

    python -m benchmarks.daily_loop

Each times one small kernel in one process, on this machine. The figures are medians.
"""

import statistics
import tempfile
import time
from pathlib import Path

from tests.support import lab

ROUNDS = 7
KERNEL = """
from tvm import te

def build():
    a = te.placeholder((4096,))
    return te.create_prim_func([a, te.compute((4096,), lambda i: a[i] + {})])
"""


CASES = {
    "A built-in, cached": (("matmul", "--set", "m=64", "--set", "n=64", "--set", "k=64"), False),
    "Your kernel, cached": (("kernel.py:build",), False),
    "Your kernel, edited": (("kernel.py:build",), True),
}


def median_seconds(folder, environment, workload, edit):
    times = []
    for number in range(ROUNDS + 1):
        (folder / "kernel.py").write_text(KERNEL.format(time.time() if edit else 1.0))
        start = time.monotonic()
        lab.cli("run", *workload, "-i", "lab.yaml", "--processes", 1, env=environment, cwd=folder)
        times += [time.monotonic() - start] * bool(number)
    return statistics.median(times)


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with lab.Serve(lab.write(folder / "lab.yaml", devices={"here": {"local": True}})) as served:
            served.wait_for("here", "idle")
            beside = [median_seconds(folder, served.env, *case) for case in CASES.values()]
        alone = [median_seconds(folder, served.env, *case) for case in CASES.values()]
    print(f"| | {' | '.join(CASES)} |\n|---|{'--:|' * len(CASES)}")
    for title, times in (("Beside `farm serve`", beside), ("Alone", alone)):
        print(f"| {title} | {' | '.join(f'{each:.2f} s' for each in times)} |")


if __name__ == "__main__":
    main()
