"""`farm node`: a Ray node for a farm on several machines, started so that it contacts nobody else."""

from __future__ import annotations

import contextlib
import json
import os
import stat
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from farm.cluster.start import OBJECT_STORE_BYTES, node_environment
from farm.core.errors import InputError
from farm.core.system import folders
from farm.core.system.network import is_loopback, parse_address


def run_node(head: str, own_host: str | None, sites: Sequence[str]) -> NoReturn:
    """Become the node, until SIGTERM. It is the head, unless it joins that from `own_host`."""
    host, port = parse_address(head, "HEAD")
    if not (os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH")):
        raise InputError(
            "whoever reaches Ray can run code on it, so every node and command needs the same secret: "
            "write `openssl rand -hex 32` to a file, and name that in RAY_AUTH_TOKEN_PATH"
        )
    if token := os.environ.get("RAY_AUTH_TOKEN_PATH"):
        with contextlib.suppress(OSError):  # Ray says so if it is missing, and it may not be ours to change.
            Path(token).chmod(Path(token).stat().st_mode & ~stat.S_IRWXO)
    home = folders.home() / "ray"
    home.mkdir(parents=True, exist_ok=True)
    environment = os.environ | node_environment(home)
    role = ["--address", head] if own_host else ["--head", "--port", str(port), "--include-dashboard=false"]
    # Ray binds loopback alone only in this mode, and in it `ray start` refuses to join another node.
    environment.pop("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", None)
    if is_loopback(own_host or host):
        raise InputError("give the addresses by which the nodes reach each other; one machine needs no node")
    command = [
        *(sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats"),
        *role,
        *("--node-ip-address", own_host or host, "--num-cpus=0", "--num-gpus=0"),
        # Ray opens its folder, with its logs and sockets, to everyone, so that lies inside a private one.
        *("--temp-dir", tempfile.mkdtemp(prefix="tvm-farm-node-", dir="/tmp") + "/ray"),
        *("--object-store-memory", str(OBJECT_STORE_BYTES)),
        *("--resources", json.dumps({f"site:{site}": 1 for site in sites})),
    ]
    os.execve(sys.executable, command, environment)
