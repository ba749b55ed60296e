"""Runs the HTTP side on a thread of its own."""

from __future__ import annotations

import asyncio
import errno
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

from aiohttp import web

from farm.core.errors import InputError
from farm.core.lab.status import FarmStatus
from farm.core.system.loop import Loop
from farm.core.system.network import host_name, is_loopback
from farm.web.routes import application

_SHUTDOWN_SECONDS = 1.0


@contextmanager
def serve_http(
    host: str, port: int, status: Callable[[], FarmStatus], allowed_hosts: Sequence[str] = ()
) -> Iterator[tuple[str, int]]:
    """Serve until the block ends, and yield the address bound. `status` must not block.

    Beyond loopback its names cannot be known, so it answers under any unless `allowed_hosts` lists them.
    """
    for name in allowed_hosts:
        if "/" in name or "*" in name or not host_name(name):
            raise InputError(f'--allow-host takes one host\'s name, as in farm.example.com, not "{name}"')
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(host, port))
        loop = stack.enter_context(closing(Loop("farm-http")))
        limited = allowed_hosts or is_loopback(listener.getsockname()[0])
        hosts = {host_name(name) for name in (host, *allowed_hosts)} - {""} if limited else None
        runner = web.AppRunner(
            application(status, hosts), access_log=None, shutdown_timeout=_SHUTDOWN_SECONDS
        )
        loop.wait(runner.setup())
        stack.callback(lambda: loop.wait(_stop(runner)))
        loop.wait(web.SockSite(runner, listener).start())
        yield listener.getsockname()[:2]


async def _stop(runner: web.AppRunner) -> None:
    await runner.cleanup()
    await asyncio.get_running_loop().shutdown_default_executor()


def _listen(host: str, port: int) -> socket.socket:
    try:
        # IPv4 first, because `localhost` often resolves to ::1 first and clients then try 127.0.0.1.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        taken = isinstance(error, OSError) and error.errno == errno.EADDRINUSE
        why = "the port is taken, perhaps by another `farm serve`" if taken else error
        raise InputError(
            f"cannot serve HTTP on {host}:{port}: {why}. Choose another with --listen."
        ) from error
