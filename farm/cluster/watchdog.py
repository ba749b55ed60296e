"""Ends Ray's processes should this one be killed. Two of them would linger for a minute, to report it."""

from __future__ import annotations

import contextlib
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path

# A process id may have gone to another program by then, so each comes with the moment of its start.
_SCRIPT = """
read -r _
for each; do
    read -r stat <"/proc/${each%:*}/stat" || continue
    set -- ${stat##*) }
    [ "${20}" != "${each#*:}" ] || kill -9 "${each%:*}"
done"""
_START_TIME = 19
"""Among the fields of /proc/PID/stat that follow the name."""


@contextlib.contextmanager
def ended_with_us(pids: Iterable[int]) -> Iterator[subprocess.Popen[bytes]]:
    known = []
    for pid in pids:
        with contextlib.suppress(OSError):
            known.append(f"{pid}:{start_time(pid)}")
    with subprocess.Popen(
        ["/bin/sh", "-c", _SCRIPT, "sh", *known],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as watchdog:
        try:
            yield watchdog
        finally:
            watchdog.kill()


def start_time(pid: int) -> int:
    return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()[_START_TIME])
