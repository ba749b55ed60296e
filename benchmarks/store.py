"""How long looking at results takes once there are many.

    python benchmarks/store.py [--results 100000] [--devices 200] [--home DIR]

Fills a store with made-up results of a realistic size, then times each command as a new process, start-up
included, and the pages over HTTP. With --home, the store is kept and a later call reuses it.
"""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path

from farm.core.errors import Status
from farm.core.lab.device import Backend
from farm.core.lab.platform import Facts, Platform
from farm.core.lab.status import DeviceState, DeviceStatus, FarmStatus
from farm.core.lab.telemetry import Telemetry
from farm.core.runs.job import Job, Plan
from farm.core.runs.result import Process, Result, RunState, Stopped
from farm.core.runs.variant import Variant
from farm.core.runs.workload import NETWORKS, Network, Workload
from farm.results import Store
from farm.results.storage.store import new_run_id
from farm.web.server import serve_http

PROCESSES, SAMPLES, REPEATS = 8, 10, 7
PAGES = (
    *("/metrics", "/", "/runs", "/runs?workload=resnet18&page=2", "/runs?device=absent", "/api/runs"),
    *("/history", "/history?workload=resnet18&device=pi-000", "/history?label=absent"),
    "/compare/latest~1/latest",
)
TARGET = {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "cortex-a76"}
READING = Telemetry(
    temperature_celsius={"soc": 51.5, "cpu": 53.0, "gpu": 48.0},
    temperature_limit_celsius={"soc": 85.0},
    power_watts={"board": 4.5},
    frequency_hertz={"cpu0": 1.8e9, "cpu4": 2.4e9, "gpu": 3e8},
    utilization_ratio={"gpu": 0.0},
    throttled=False,
    governors={"cpu0": "performance", "cpu4": "performance"},
    load_average=0.9,
)


def made_up(job: Job) -> Result:
    processes = tuple(
        Process(
            tuple(random.gauss(0.05, 0.001) for _ in range(SAMPLES)), turn=turn, before=READING, after=READING
        )
        for turn in range(PROCESSES)
    )
    return Result(
        *(job.number, job.device, job.workload.name, job.variant.name, Status.OK),
        processes=processes,
        stopped=Stopped.PRECISE,
        verified=True,
        target=TARGET,
        threads=4,
        flops=10**9,
        build_seconds={"import": 1.0, "schedule": 2.0, "codegen": 3.0, "link": 0.1},
    )


def fill(store: Store, results: int, devices: list[str]) -> None:
    """Each run is every network on every device."""
    jobs = tuple(
        Job(number, device, Workload(name, Network(name)), Variant())
        for number, (device, name) in enumerate(itertools.product(devices, NETWORKS))
    )
    outcomes = [made_up(job) for job in jobs]
    for _ in range(max(results // len(jobs), 1)):
        run_id = new_run_id()
        store.create_run(Plan(jobs), run_id)
        for outcome in outcomes:
            store.add_result(run_id, dataclasses.replace(outcome, finished_at=time.time()))
        store.set_state(run_id, RunState.FINISHED)


def measure(name: str, action: Callable[[], object]) -> None:
    took = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        action()
        took.append((time.perf_counter() - start) * 1000)
    print(f"{name:44} median {statistics.median(took):5.0f} ms, {min(took):.0f} to {max(took):.0f}")


def time_command(line: str) -> None:
    command = [Path(sys.executable).with_name("farm"), *line.split()]
    measure(f"farm {line}", lambda: subprocess.run(command, stdout=subprocess.DEVNULL, check=True))


def time_pages(devices: list[str]) -> None:
    facts = Facts(Platform(TARGET, "aarch64"), "Cortex-A76")
    status = FarmStatus(
        tuple(
            DeviceStatus(
                name, Backend.CPU, "pi", {}, DeviceState.IDLE, up=True, facts=facts, telemetry=READING
            )
            for name in devices
        )
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with serve_http("127.0.0.1", 0, lambda: status) as (host, port):
        for path in PAGES:
            measure(f"GET {path}", lambda url=f"http://{host}:{port}{path}": direct.open(url).read())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=int, default=100_000)
    parser.add_argument("--devices", type=int, default=200)
    parser.add_argument("--home", type=Path)
    options = parser.parse_args()
    devices = [f"pi-{number:03}" for number in range(options.devices)]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FARM_HOME"] = str(options.home or scratch)
        with Store() as store:
            if not store.runs():
                fill(store, options.results, devices)
            stored, jobs = sum(store.counters().jobs.values()), store.runs()[0].jobs
        print(
            f"{stored} results, {jobs} a run, {len(devices)} devices, {store.path.stat().st_size >> 20} MiB"
        )
        time_pages(devices)
        for line in (
            "runs",
            "show latest",
            "show latest --json",
            "history resnet18",
            f"history resnet18 -d {devices[0]}",
            "metrics",
        ):
            time_command(line)


if __name__ == "__main__":
    main()
