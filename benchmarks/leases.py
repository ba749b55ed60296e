"""A lease through the farm and SSH, beside TVM's own tracker and server without SSH.

python -m benchmarks.leases
"""

import asyncio
import os
import statistics
import tempfile
import time
from pathlib import Path

from tvm import rpc

from farm.core.runs.bundle import Bundle
from farm.devices import files
from farm.devices.console import Console
from farm.devices.ssh import SshTransport
from tests.support import lab, stock
from tests.support.sshd import Sshd

ROUNDS = 10
LEASES_A_ROUND = 10
ARTIFACT_BYTES = 50_000_000
MIB = 2**20


def loaded(tracker, library):
    remote = tracker.request("pi", session_timeout=60)
    remote.upload(library)
    module = remote.load_module(Path(library).name)
    module.time_evaluator("nothing", remote.cpu(), number=1, repeat=3)()
    return remote


def seconds_a_lease(tracker, library):
    """Back to back, so that nothing can be prepared in a pause."""
    start = time.perf_counter()
    for _ in range(LEASES_A_ROUND):
        loaded(tracker, library)
    return (time.perf_counter() - start) / LEASES_A_ROUND


def stock_upload(tracker, path):
    remote = tracker.request("pi")
    start = time.perf_counter()
    remote.upload(str(path))
    return time.perf_counter() - start


async def our_upload(sshd, path):
    transport = await SshTransport.open(sshd.address)
    arguments = (
        Console(transport),
        Bundle.of([path]),
        {path.name: path},
        str(sshd.home / "artifacts"),
        10**9,
        "pi",
    )
    start = time.perf_counter()
    await files.deliver(*arguments)
    seconds = time.perf_counter() - start
    again = await files.deliver(*arguments)
    await transport.close()
    return seconds, again.bytes_sent


def resident_mb(tracker, library, processes):
    remote = loaded(tracker, library)
    time.sleep(0.5)
    total = sum(process.memory_info().rss for process in processes())
    del remote
    return total / 1e6


def main():
    library = str(lab.kernel_library())
    with (
        tempfile.TemporaryDirectory() as scratch,
        Sshd(Path(scratch, "sshd")) as sshd,
        lab.Serve(lab.write(Path(scratch, "lab.yaml"), devices={"pi": sshd.entry()})) as served,
        stock.tracker() as (port, _),
        stock.server("pi", port) as (_, server),
    ):
        served.wait_for("pi", "idle")
        ours, theirs = rpc.connect_tracker(*served.tracker), rpc.connect_tracker("127.0.0.1", port)
        time.sleep(5)  # The farm's Builder is still importing TVM.
        rounds = [[seconds_a_lease(tracker, library) for tracker in (theirs, ours)] for _ in range(ROUNDS)]
        stock_lease, our_lease = map(statistics.median, zip(*rounds, strict=True))

        uploads = []
        for _ in range(5):
            (path := Path(scratch, "weights")).write_bytes(os.urandom(ARTIFACT_BYTES))
            uploads.append((stock_upload(theirs, path), *asyncio.run(our_upload(sshd, path))))
        stock_seconds, our_seconds, repeats = zip(*uploads, strict=True)
        stock_rate, our_rate = (
            ARTIFACT_BYTES / MIB / statistics.median(s) for s in (stock_seconds, our_seconds)
        )

        stock_mb = resident_mb(theirs, library, lambda: [server, *server.children(recursive=True)])
        our_mb = resident_mb(ours, library, lambda: [p for p in sshd.processes() if p.name() != "sshd"])

    print("| | Stock | Farm | Ratio | Target |\n|---|---|---|---|---|")
    lease = f"{stock_lease * 1e3:.1f} ms | {our_lease * 1e3:.1f} ms | {our_lease / stock_lease:.2f}"
    print(f"| Lease, upload, load and time a tiny kernel | {lease} | at most 0.3 |")
    rate = f"{stock_rate:.0f} MiB/s | {our_rate:.0f} MiB/s | {our_rate / stock_rate:.1f}"
    print(f"| Send 50 MB | {rate} | at least 4 |")
    print(f"| Send it again | 50 MB | {max(repeats)} bytes | | nothing |")
    memory = f"{stock_mb:.0f} MB | {our_mb:.0f} MB | {our_mb / stock_mb:.2f}"
    print(f"| Resident on the device while serving | {memory} | at most 25 MB |")


if __name__ == "__main__":
    main()
