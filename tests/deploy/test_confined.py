"""The unit's own command, confined as far as that can be done without systemd as the first process."""

import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import lab
from tests.support.programs import lacking, need

UNIT = (Path(__file__).parents[2] / "deploy/systemd/tvm-farm.service").read_text()
SETTINGS = dict(re.findall(r"^(\w+)=(.*)$", UNIT, re.M))
CONFINE = """
    ip link set lo up
    for folder in {writable}; do mount --bind $folder $folder; done
    mount -o remount,bind,ro /
    exec setpriv --no-new-privs --bounding-set -all --inh-caps -all "$@"
"""


def allowed_calls(group):
    listed = subprocess.check_output([need("systemd-analyze", "systemd"), "syscall-filter", group], text=True)
    names = [line.strip() for line in listed.splitlines()[1:] if line.strip() and "#" not in line]
    return {call for name in names for call in (allowed_calls(name) if name[0] == "@" else [name])}


@pytest.mark.slow
def test_it_runs_a_job_on_a_read_only_system_without_capabilities_and_within_its_filters(tmp_path):
    if os.geteuid():
        lacking("making a mount namespace takes root")
    trace, log = tmp_path / "calls", tmp_path / "log"
    inventory = lab.write(tmp_path / "lab.yaml", devices={"here": {"local": True}})
    arguments = shlex.split(SETTINGS["ExecStart"].replace("/etc/tvm-farm/inventory.yaml", str(inventory)))[
        1:-1
    ]
    folders = {
        "HOME": str(tmp_path),
        "FARM_HOME": str(tmp_path / "state"),
        "FARM_CACHE": str(tmp_path / "cache"),
    }
    command = [
        *(
            "unshare",
            "--mount",
            "--net",
            "sh",
            "-ec",
            CONFINE.format(writable=SETTINGS["ReadWritePaths"]),
            "sh",
        ),
        *(need("strace", "strace"), "-f", "-qq", "-o", trace, "-e", "signal=none", "-s", "0"),
        *(sys.executable, "-m", "farm", *arguments, "--run", "matmul"),
    ]
    with (
        log.open("w") as output,
        subprocess.Popen(command, env={"PATH": os.environ["PATH"], **folders}, stderr=output) as process,
    ):
        try:
            lab.until(lambda: process.poll() is not None or re.search("scheduled run", log.read_text()), 500)
        finally:
            for child in psutil.Process(process.pid).children():
                if "serve" in child.cmdline():
                    child.send_signal(signal.SIGTERM)
    assert "1 of 1 jobs ok" in log.read_text() and process.returncode == 0
    text = trace.read_text(errors="replace")
    assert set(re.findall(r" socket\((\w+)", text)) <= set(SETTINGS["RestrictAddressFamilies"].split())
    assert (
        set(re.findall(r"^\d+ +(\w+)\(", text, re.M)) - allowed_calls(SETTINGS["SystemCallFilter"]) == set()
    )
