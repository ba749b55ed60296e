"""2,000 leases while processes are killed at random: are results whole, and is anything leaking?

python -m benchmarks.soak

Kernels' processes, agents and SSH sessions are killed throughout. Actors are killed only in the
first quarter, since a restart would hide a leak in them. A run gets only so many kills. Each costs
work that must be done again, so on a slow machine endless ones would let hardly any job finish.
"""

import collections
import contextlib
import json
import random
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support import lab
from tests.support.sshd import Sshd

LEASES = 2000
DEVICES = 8
WORKLOADS = 8
PROCESSES = 4
KILL_EVERY_SECONDS = 0.7
DEVICE_KILLS_A_RUN = 25
ACTOR_KILLS_A_RUN = 12


def kill_at_random(candidates, stop, seconds, most, kills):
    while most and not stop.wait(random.uniform(0, 2 * seconds)):
        with contextlib.suppress(psutil.Error, IndexError):
            victim = random.choice(candidates())
            name = victim.name().partition(".")[0]
            victim.kill()
            kills[name] += 1
            most -= 1


def usage(served, sshd):
    lab.until(lambda: all(device["state"] == "idle" for device in served.devices().values()), 120)
    time.sleep(2)
    controller = [psutil.Process(served.process.pid), *served.processes()]
    return (
        round(sum(process.memory_info().rss for process in controller) / 1e6),
        sum(process.num_fds() for process in controller),
        len(controller) + len(sshd.processes()),
    )


def one_run(served, suite, killers, kills):
    stop = threading.Event()
    threads = [threading.Thread(target=kill_at_random, args=(c, stop, *rest, kills)) for c, *rest in killers]
    command = lab.command("run", suite, "--processes", PROCESSES, "--json")
    with subprocess.Popen(command, env=served.env, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as run:
        for thread in threads:
            thread.start()
        output, messages = run.communicate()
    stop.set()
    for thread in threads:
        thread.join()
    assert output, messages.decode()
    return json.loads(output)["results"]


def main():
    random.seed(0)
    errors = collections.Counter()
    kills, statuses, leases, faults = collections.Counter(), collections.Counter(), 0, 0
    with tempfile.TemporaryDirectory() as scratch, Sshd(Path(scratch, "sshd")) as sshd:
        devices = {f"d{n}": sshd.entry(exclusive=False, threads=1) for n in range(DEVICES)}
        workloads = {f"w{n}": lab.kernel("nothing") for n in range(WORKLOADS)}
        suite = lab.write(Path(scratch, "suite.yaml"), workloads=workloads)
        expected = [(device, workload) for device in devices for workload in workloads]
        with lab.Serve(lab.write(Path(scratch, "lab.yaml"), devices=devices)) as served:

            def actors():
                return [process for process in served.processes() if "Actor" in " ".join(process.cmdline())]

            print("| Leases | Controller (MB) | Descriptors | Processes |\n|---|---|---|---|")
            while leases < LEASES:
                killers = [(sshd.processes, KILL_EVERY_SECONDS, DEVICE_KILLS_A_RUN)]
                killers += [(actors, 3, ACTOR_KILLS_A_RUN)] * (leases < LEASES / 4)
                results = one_run(served, suite, killers, kills)
                faults += [(result["device"], result["workload"]) for result in results] != expected
                statuses.update(result["status"] for result in results)
                errors.update(f"{r['status']}: {r['error']}" for r in results if r["status"] != "ok")
                leases += sum(len(result["processes"]) for result in results)
                print("| {} | {} | {} | {} |".format(leases, *usage(served, sshd)), flush=True)
            families = text_string_to_metric_families(served.get("/metrics").decode())
            stored = sum(s.value for family in families if family.name == "farm_jobs" for s in family.samples)
    print(f"\nKilled: {dict(kills)}\nResults: {dict(statuses)}")
    print(*(f"{count} times {error}" for error, count in errors.most_common()), sep="\n")
    print(f"Runs with a lost or doubled result: {faults}. Stored: {stored:.0f} of {statuses.total()}.")
    raise SystemExit(bool(faults) or stored != statuses.total())


if __name__ == "__main__":
    main()
