"""What `ray.init` has no arguments for, which is why pyproject.toml holds Ray to one minor version.

These reach into Ray's private code. Should a name there change, a patch that is a convenience is left out,
and one that keeps Ray off the network refuses to go on.
"""

from __future__ import annotations

import contextlib
import pkgutil
from collections.abc import Iterator

import ray

from farm.core.errors import FarmError

_CONSTANTS = "ray._private.ray_constants"
_NODE = "ray._private.node:Node"
_SERVICES = "ray._private.services"
_NO_AGENTS = {
    # The raylet must have both, and dies with them. It holds their stdin open for as long as it lives.
    "--dashboard_agent_command": '/bin/sh -c "read -r _"',
    "--runtime_env_agent_command": '/bin/sh -c "read -r _"',
    # With a port of 0, the raylet waits for an agent to choose one. Nothing listens on this one.
    "--metrics-agent-port": "9",
    "--metrics_export_port": "9",
    "--runtime_env_agent_port": "9",
    "--dashboard_agent_listen_port": "9",
}
"""The raylet's options, of which the last counts."""


@contextlib.contextmanager
def offline(loopback: bool) -> Iterator[None]:
    """Ray read both from the environment when it was imported, so setting the variables comes too late."""
    with contextlib.ExitStack() as stack:
        for name, value in (("ENABLE_RAY_CLUSTER", not loopback), ("RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)):
            if not _replace(stack, _CONSTANTS, name, value):
                raise FarmError(
                    f"Ray {ray.__version__} has no {name}, so the farm cannot keep it off the network; "
                    "install the version of Ray that tvm-farm asks for"
                )
        yield


def without_unused_processes() -> contextlib.ExitStack:
    """Five Python processes that a farm has no use for, and that would double its time to start."""
    stack = _without(_NODE, "start_monitor", "start_log_monitor", "start_api_server")
    with contextlib.suppress(ImportError, AttributeError):
        start = pkgutil.resolve_name(f"{_SERVICES}:start_ray_process")

        def start_without_agents(command: list[str], *args: object, **kwargs: object) -> object:
            if any(option.startswith("--dashboard_agent_command=") for option in command):
                command = [*command, *(f"{option}={value}" for option, value in _NO_AGENTS.items())]
            return start(command, *args, **kwargs)

        _replace(stack, _SERVICES, "start_ray_process", start_without_agents)
    return stack


def without_error_listener() -> contextlib.ExitStack:
    """It prints to stdout, which may be a JSON document, whenever an actor or a node dies."""
    return _without("ray._private.worker", "listen_error_messages")


def forget_token() -> None:
    """Ray keeps the first token that a process has read, and each private farm has its own."""
    with contextlib.suppress(ImportError, AttributeError):
        pkgutil.resolve_name("ray._raylet:AuthenticationTokenLoader").instance().reset_cache()


def _without(owner: str, *functions: str) -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    for name in functions:
        _replace(stack, owner, name, lambda *_, **__: None)
    return stack


def _replace(stack: contextlib.ExitStack, owner_name: str, name: str, value: object) -> bool:
    try:
        owner = pkgutil.resolve_name(owner_name)
        stack.callback(setattr, owner, name, getattr(owner, name))
    except (ImportError, AttributeError):
        return False
    setattr(owner, name, value)
    return True
