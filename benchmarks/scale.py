"""Many SSH devices on this machine, against few.

python -m benchmarks.scale [COUNT ...]

Each device times a kernel that sleeps for a second, in one process. The devices' own
work (sshd, shells, agents) runs on the same cores as the controller.
"""

import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support import lab
from tests.support.sshd import Sshd

IDLE_SECONDS = 30


def cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def measure(count, folder):
    with Sshd(folder / "sshd") as sshd:
        devices = {f"d{n:03}": sshd.entry(exclusive=False, threads=1) for n in range(count)}
        suite = lab.write(folder / "suite.yaml", workloads={"sleep": lab.kernel("second")})
        start = time.monotonic()
        with lab.Serve(lab.write(folder / "lab.yaml", devices=devices)) as served:
            while sum(device["state"] == "idle" for device in served.devices().values()) < count:
                assert time.monotonic() - start < 600, served.log()
                time.sleep(0.5)
            figures = {"All idle after (s)": time.monotonic() - start}

            run = lab.cli_json("run", suite, "--processes", "1", env=served.env)
            figures["The run (s)"] = run["finished_at"] - run["started_at"]

            controller = [psutil.Process(served.process.pid), *served.processes()]
            figures["Controller, resident (GB)"] = sum(p.memory_info().rss for p in controller) / 1e9
            figures["Controller, shared pages once (GB)"] = (
                sum(p.memory_full_info().pss for p in controller) / 1e9
            )
            scrapes = []
            for _ in range(20):
                start = time.monotonic()
                served.get("/metrics")
                scrapes.append(time.monotonic() - start)
            figures["A scrape (ms)"] = statistics.median(scrapes) * 1e3
            before = cpu_seconds(controller)
            time.sleep(IDLE_SECONDS)
            figures["Idle (% of a core)"] = (cpu_seconds(controller) - before) / IDLE_SECONDS * 100
    return figures


def main():
    counts = list(map(int, sys.argv[1:])) or [20, 200, 1000]
    with contextlib.ExitStack() as stack:
        found = [measure(n, Path(stack.enter_context(tempfile.TemporaryDirectory()))) for n in counts]
    print(f"| Devices | {' | '.join(map(str, counts))} |\n|---|{'--:|' * len(counts)}")
    for name in found[0]:
        print(f"| {name} | {' | '.join(f'{each[name]:.3g}' for each in found)} |")


if __name__ == "__main__":
    main()
