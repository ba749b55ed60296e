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


def median_seconds(folder, environment, edit):
    times = []
    for number in range(ROUNDS + 1):
        (folder / "kernel.py").write_text(KERNEL.format(time.time() if edit else 1.0))
        start = time.monotonic()
        lab.cli("run", "kernel.py:build", "-i", "lab.yaml", "--processes", 1, env=environment, cwd=folder)
        times += [time.monotonic() - start] * bool(number)
    return statistics.median(times)


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with lab.Serve(lab.write(folder / "lab.yaml", devices={"here": {"local": True}})) as served:
            served.wait_for("here", "idle")
            beside = [median_seconds(folder, served.env, edit) for edit in (False, True)]
        alone = [median_seconds(folder, served.env, edit) for edit in (False, True)]
    print("| | Cached | Edited |\n|---|--:|--:|")
    for title, times in (("Beside `farm serve`", beside), ("Alone", alone)):
        print(f"| {title} | {times[0]:.1f} s | {times[1]:.1f} s |")


if __name__ == "__main__":
    main()
