"""Starting or joining Ray, so that it listens on loopback only and contacts nobody."""

from __future__ import annotations

import contextlib
import logging
import os
import secrets
import shutil
import signal
import socket
import tempfile
import threading
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import ray

from farm.cluster import ray_patches
from farm.cluster.actor import USER_HOME
from farm.cluster.remote import require_ray
from farm.cluster.watchdog import ended_with_us
from farm.core import locks
from farm.core.errors import FarmError, InputError
from farm.core.network import is_loopback, parse_address

NAMESPACE = "tvm-farm"
OBJECT_STORE_BYTES = 256 * 1024 * 1024

_FOLDER_PREFIX = "tvm-farm-ray-"
_RAY_FILES = "ray"
"""Ray opens the folder that it is given to everyone, so it gets this one inside a private one."""
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    # Under `uv run`, Ray would build the environment again for each worker, and hang.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_PRIVATE = {
    "ORT_DISABLE_TELEMETRY": "1",
    "RAY_AUTH_MODE": "token",
    # A local device's agent would inherit the workers' niceness of 15.
    "RAY_worker_niceness": "0",
    # A model that fills the memory must end its own job, not an actor.
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_enable_pipe_based_agent_to_parent_health_check": "1",  # ray_patches.py relies on it.
    "RAY_worker_maximum_startup_concurrency": "8",
    # Bookkeeping that nobody reads, and that keeps an idle farm busy.
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
}


@dataclass(frozen=True)
class Cluster:
    address: str
    token_file: str | None = None


class _Shared:
    """Ray allows a process one cluster, so all its Fleets share that until the last one closes."""

    users = 0
    cluster: Cluster
    stack = contextlib.ExitStack()


@contextlib.contextmanager
def connected(wanted: Cluster | None = None) -> Iterator[Cluster]:
    """To `wanted`, or else to a private Ray. One that the process already uses is kept."""
    if not _Shared.users:
        if ray.is_initialized():
            _Shared.cluster = Cluster(ray.get_runtime_context().gcs_address)
        else:
            _Shared.cluster = _Shared.stack.enter_context(_joined(wanted) if wanted else _private())
    _Shared.users += 1
    try:
        yield _Shared.cluster
    finally:
        _Shared.users -= 1
        if not _Shared.users:
            _Shared.stack.close()


def has_site(site: str) -> bool:
    """Whether a node of that site is alive. Ray takes about 15 s to notice that one has died."""
    require_ray()
    return f"site:{site}" in ray.cluster_resources()


def node_environment(folder: Path) -> dict[str, str]:
    """What Ray's own processes need.

    Its head asks cloud metadata addresses who its provider is, even with usage statistics off.
    Only a ~/ray_bootstrap_config.yaml stops that, so they get a HOME that holds one.
    """
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    home = Path.home()
    user_packages = os.environ.get("PYTHONUSERBASE", str(home / ".local"))
    return {**_QUIET, **_PRIVATE, "HOME": str(folder), USER_HOME: str(home), "PYTHONUSERBASE": user_packages}


@contextlib.contextmanager
def _private() -> Iterator[Cluster]:
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(_temporary_folder())
        token = folder / "token"
        token.touch(0o600)
        token.write_text(secrets.token_hex(32))
        stack.enter_context(_settings(str(token), loopback=True))
        stack.callback(_shut_down, folder)
        with _environment(node_environment(folder)), ray_patches.without_unused_processes():
            context = _init(
                address="local",
                include_dashboard=False,
                num_cpus=0,
                num_gpus=0,
                object_store_memory=OBJECT_STORE_BYTES,
                _temp_dir=str(folder / _RAY_FILES),
            )
        stack.enter_context(ended_with_us(process.pid for process in _started(folder)))
        yield Cluster(context.address_info["gcs_address"], str(token))


@contextlib.contextmanager
def _joined(cluster: Cluster) -> Iterator[Cluster]:
    host, port = parse_address(cluster.address, "--address")
    try:
        # Ray would go on trying for minutes.
        socket.create_connection((host, port), timeout=5).close()
    except OSError as error:
        raise InputError(f"no Ray cluster answers at {cluster.address}: {error.strerror or error}") from None
    with contextlib.ExitStack() as stack:
        stack.enter_context(_settings(cluster.token_file, loopback=is_loopback(host)))
        stack.callback(ray.shutdown)
        _init(address=cluster.address)
        yield cluster


def _init(**arguments: Any) -> Any:
    ray_patches.forget_token()
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        with warnings.catch_warnings(), ray_patches.without_error_listener():
            warnings.simplefilter("ignore")
            return ray.init(
                namespace=NAMESPACE, logging_level=logging.CRITICAL, log_to_driver=False, **arguments
            )
    except Exception as error:
        raise FarmError(f"Ray cannot start: {' '.join(str(error).split())[:500]}") from error
    finally:
        # Ray's own handler would exit at once, with leases and runs still open.
        if threading.current_thread() is threading.main_thread() and on_terminate is not None:
            signal.signal(signal.SIGTERM, on_terminate)


@contextlib.contextmanager
def _settings(token_file: str | None, loopback: bool) -> Iterator[None]:
    variables = dict(_QUIET)
    if token_file:
        variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": token_file}
    if loopback:
        # Whatever its name says, this is what makes Ray bind 127.0.0.1 on Linux too.
        variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    with ray_patches.offline(loopback), _environment(variables):
        yield


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextlib.contextmanager
def _temporary_folder() -> Iterator[Path]:
    """In /tmp, since Ray's socket paths leave room for 39 characters.

    Its lock keeps systemd from cleaning it under a farm that stands for months, and shows which
    folders were left by a farm that was killed.
    """
    for old in Path("/tmp").glob(f"{_FOLDER_PREFIX}*/"):
        with contextlib.suppress(OSError, locks.LockHeld):
            if (old / "token").exists() and old.stat().st_uid == os.getuid():
                with locks.locked(old, locks.give_up_after(0)):
                    shutil.rmtree(old)
    with (
        tempfile.TemporaryDirectory(prefix=_FOLDER_PREFIX, dir="/tmp", ignore_cleanup_errors=True) as name,
        locks.locked(Path(name)),
    ):
        yield Path(name)


def _started(folder: Path) -> list[psutil.Process]:
    """The processes of the Ray that we started in `folder`."""
    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if any(str(folder) in argument for argument in child.cmdline()):
                found += [child, *child.children(recursive=True)]
    return found


def _shut_down(folder: Path) -> None:
    started = _started(folder)
    ray.shutdown()
    for process in started:
        with contextlib.suppress(psutil.Error):
            process.kill()
