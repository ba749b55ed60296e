"""A tracker and a group of devices on a thread, without Ray."""

import asyncio
import contextlib
import socket
import struct

from farm.core.system.loop import Loop
from farm.devices.health import Policy
from farm.hosting.device_group import DeviceGroup
from farm.leasing import client, rpc
from farm.leasing.tracker import Tracker
from tests.support.lab import until

EAGER = Policy(
    first_retry_seconds=0.05, longest_retry_seconds=0.3, refused_retry_seconds=0.3, quarantine_seconds=1.0
)


class Bench:
    """TVM's own client cannot be used from this process, which relays its bytes; `lease` speaks by hand."""

    def __init__(self, *devices, policy=EAGER, token=None):
        self.loop = Loop()
        self.loop.wait(self._start(devices, policy, token))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.loop.wait(self._stop())
        self.loop.close()

    def do(self, function, *arguments):
        async def on_the_loop():
            return function(*arguments)

        return self.loop.wait(on_the_loop())

    def status(self, name):
        return self.do(lambda: self.group.monitors[name].status())

    def wait_for(self, name, state, seconds=60):
        try:
            return until(lambda: (status := self.status(name)).state == state and status, seconds)
        except AssertionError:
            raise AssertionError(f"not {state}: {self.status(name)}") from None

    def request(self, key, priority=1, user="test"):
        return self.loop.wait(client.request(self.address, key, user, priority))

    def request_soon(self, key, priority=1, user="test"):
        return asyncio.run_coroutine_threadsafe(
            client.request(self.address, key, user, priority), self._events
        )

    @contextlib.contextmanager
    def lease(self, key, seconds=None):
        """A socket to an agent that has answered."""
        with connect(self.request(key), seconds) as connection:
            begin_session(connection)
            yield connection

    async def _start(self, devices, policy, token):
        self._events = asyncio.get_running_loop()
        self.tracker = Tracker("secret", token)
        self.tracker.set_devices({device.name: device.keys for device in devices})
        self._server = await self.tracker.listen("127.0.0.1", 0)
        self.address = self._server.sockets[0].getsockname()
        self.group = DeviceGroup(lambda: asyncio.sleep(0, self.address), "secret", policy)
        await self.group.start("127.0.0.1")
        self.group.set_devices(devices, {})

    async def _stop(self):
        await self.group.stop()
        self._server.close()


def connect(grant, seconds=None):
    connection = socket.create_connection((grant.host, grant.port), timeout=60)
    connection.sendall(rpc.greeting(f"client:{grant.ticket}" + (f" -timeout={seconds}" if seconds else "")))
    if receive(connection, 4) != struct.pack("<i", rpc.MAGIC):
        connection.close()
        raise PermissionError("the gateway refused the key")
    receive(connection, *struct.unpack("<i", receive(connection, 4)))
    return connection


def begin_session(connection):
    connection.sendall(struct.pack("<QiQ5si", 21, 2, 5, b"0.8.0", 0))
    assert packet(connection)[0] == 4


def packet(connection):
    """Its code and body."""
    size, code = struct.unpack("<Qi", receive(connection, 12))
    return code, receive(connection, size - 4)


def receive(connection, count):
    data = b""
    while len(data) < count and (more := connection.recv(count - len(data))):
        data += more
    return data


def is_waiting(connection):
    connection.settimeout(0.7)
    try:
        with contextlib.suppress(TimeoutError):
            begin_session(connection)
            return False
        return True
    finally:
        connection.settimeout(60)
