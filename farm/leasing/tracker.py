"""TVM's tracker protocol in front of the lease queue.

TVM's own tracker cannot put a device under both its name and its pool, withdraw a sick device, or
refuse a request. Three kinds of peer connect: clients, stock RPC servers, and DeviceHosts.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import hmac
import ipaddress
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from farm.core.errors import suggestion
from farm.core.lab.channel import WAIT_SECONDS
from farm.leasing import accounts, wire
from farm.leasing.queue import Grant, LeaseQueue, Offer, Request
from farm.leasing.wire import Code, ProtocolError

MAX_CONNECTIONS = 2048
MAX_UNREAD_BYTES = 4 * 1024 * 1024
_OTHER_LOOPBACK = {"127.0.0.1": "::1", "::1": "127.0.0.1"}


@dataclass(eq=False)
class _Peer:
    writer: asyncio.StreamWriter
    offers: dict[str, Offer] = field(default_factory=dict)
    """A DeviceHost's by device; a stock server's by its one-time key."""
    request: tuple[Request, asyncio.TimerHandle] | None = None
    server: tuple[str, str, int] | None = None
    """A stock server's key, host and port."""
    gateway_port: int | None = None

    @property
    def host(self) -> str:
        return str(self.writer.get_extra_info("peername")[0])

    @functools.cached_property
    def is_own_user(self) -> bool:
        ends = (self.writer.get_extra_info(end)[:2] for end in ("peername", "sockname"))
        try:
            return accounts.uid_of(*ends) == os.geteuid()
        except OSError as error:
            raise ProtocolError(f"the tracker cannot tell who you are ({error}); set FARM_TOKEN") from None

    def send(self, message: object) -> None:
        if self.writer.transport.get_write_buffer_size() > MAX_UNREAD_BYTES:
            self.writer.transport.abort()
        if not self.writer.is_closing():
            self.writer.write(wire.encode(message))

    def reachable(self, host: str) -> str:
        """This machine's address, as this peer knows it, in place of one that means "here"."""
        try:
            here = ipaddress.ip_address(host).is_unspecified
        except ValueError:
            here = False
        return str(self.writer.get_extra_info("sockname")[0]) if here else host


class Tracker:
    def __init__(self, secret: str, token: str | None = None) -> None:
        """DeviceHosts prove themselves with `secret`.

        With a `token`, every key is `TOKEN/key`. Without one, only this process's own user is served.
        """
        self.queue = LeaseQueue()
        self._secret = secret
        self._token = token
        self._peers: set[_Peer] = set()
        self._keys: dict[str, tuple[str, ...]] = {}
        self._devices_by_key: dict[str, list[str]] = {}
        self._refusals: dict[str, str] = {}
        self._gateway_ports: dict[str, int] = {}

    async def listen(self, host: str, port: int) -> asyncio.Server:
        host = self._host = await wire.one_address(host)
        server = await asyncio.start_server(self._serve, host, port, backlog=MAX_CONNECTIONS)
        # A stock client tries only the first address that "localhost" has.
        if other := _OTHER_LOOPBACK.get(host):
            port = server.sockets[0].getsockname()[1]
            with contextlib.suppress(OSError):  # This machine has no such address.
                second = await asyncio.start_server(self._serve, other, port, backlog=MAX_CONNECTIONS)
                self._closing = asyncio.create_task(_close_with(server, second))
        return server

    def set_devices(self, keys: Mapping[str, tuple[str, ...]]) -> None:
        """Each device's keys. They are known from here, so a DeviceHost's restart refuses nobody."""
        self._keys = dict(keys)
        self._devices_by_key = {}
        for device, its_keys in keys.items():
            for key in its_keys:
                self._devices_by_key.setdefault(key, []).append(device)
        self._refuse_hopeless()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        peer = _Peer(writer)
        try:
            if len(self._peers) >= MAX_CONNECTIONS:
                refusal = [Code.FAIL, f"the tracker is at its limit of {MAX_CONNECTIONS} connections"]
                writer.write(wire.TRACKER_MAGIC + wire.encode(refusal))
                return
            self._peers.add(peer)
            wire.keep_alive(writer)
            async with asyncio.timeout(wire.STALL_SECONDS):
                if await reader.readexactly(len(wire.TRACKER_MAGIC)) != wire.TRACKER_MAGIC:
                    return
            writer.write(wire.TRACKER_MAGIC)
            while True:
                self._handle(peer, await wire.receive(reader, wire.MAX_MESSAGE_BYTES, writer))
        except ProtocolError as error:
            peer.send([Code.FAIL, str(error)])
        except wire.BROKEN:
            pass
        finally:
            self._drop(peer)

    def _drop(self, peer: _Peer) -> None:
        self._peers.discard(peer)
        self._end_request(peer)
        for offer in peer.offers.values():
            self.queue.withdraw(offer)
        peer.writer.close()
        if peer.server:
            self._refuse_hopeless()

    def _handle(self, peer: _Peer, message: Any) -> None:
        match message:
            case [Code.REQUEST, str(key), str(user), int(priority)]:
                self._request(peer, key, user, priority)
            case [Code.SUMMARY]:
                peer.send([Code.SUCCESS, self._summary(peer)])
            case [Code.PING]:
                peer.send(Code.SUCCESS)
            case [Code.STOP, *_]:
                peer.send(Code.FAIL)
            case [Code.UPDATE_INFO, {"key": str(key), "addr": [str() | None as host, int(port)]}]:
                peer.server = (self._bare(peer, key.removeprefix("server:")), host or peer.host, port)
                peer.send(Code.SUCCESS)
            case [Code.PUT, str(key), [int(port), str(ticket)], *custom]:
                host = custom[0] if custom and isinstance(custom[0], str) else peer.host
                self._put(peer, self._bare(peer, key), Grant(host, port, ticket))
            case [Code.GET_PENDING_MATCHKEYS]:
                peer.send(list(peer.offers))
            case [Code.HOST, str(secret), int(port)] if _same(secret, self._secret):
                peer.gateway_port = port
            case [Code.OFFER, str(device), list(keys), ticket, refusal] if peer.gateway_port:
                self._gateway_ports[device] = peer.gateway_port
                self._offer(peer, device, tuple(keys), ticket, refusal)
            case _:
                raise ProtocolError("not a message of TVM's tracker protocol")

    def _bare(self, peer: _Peer, key: str) -> str:
        """Return the key without its token, if the peer may use it."""
        if self._token is not None:
            token, _, key = key.partition("/")
            if not _same(token, self._token):
                raise ProtocolError("this tracker needs its token: give the key as TOKEN/key")
        elif not peer.is_own_user:
            raise ProtocolError(
                "this tracker serves only the account that runs it. For other accounts, "
                "start farm serve with FARM_TOKEN set, and give the key as TOKEN/key"
            )
        if ":" in key:
            # Stock clients split a summary's keys at the colon, so one such key would break them all.
            raise ProtocolError("a key cannot hold a colon")
        return key

    def _put(self, peer: _Peer, key: str, grant: Grant) -> None:
        # A stock server accepts only its newest one-time key.
        for offer in peer.offers.values():
            self.queue.withdraw(offer)
        peer.server = (key, grant.host, grant.port)
        peer.offers = {grant.ticket: Offer((key,), grant, lambda _user: peer.offers.clear())}
        peer.send(Code.SUCCESS)
        self.queue.offer(peer.offers[grant.ticket])

    def _offer(
        self, peer: _Peer, device: str, keys: tuple[str, ...], ticket: str | None, refusal: str | None
    ) -> None:
        if old := peer.offers.pop(device, None):
            self.queue.withdraw(old)
        self._refusals.pop(device, None)
        if refusal:
            self._refusals[device] = refusal
            self._refuse_hopeless()
        elif ticket:
            grant = Grant(self._host, self._gateway_ports[device], ticket)
            peer.offers[device] = Offer(keys, grant, lambda user: peer.send([Code.GRANTED, ticket, user]))
            self.queue.offer(peer.offers[device])

    def _request(self, peer: _Peer, key: str, user: str, priority: int) -> None:
        def granted(grant: Grant) -> None:
            self._end_request(peer)
            peer.send([Code.SUCCESS, [peer.reachable(grant.host), grant.port, grant.ticket]])

        self._end_request(peer)
        try:
            key = self._bare(peer, key)
            refusal = self._hopeless(key)
        except ProtocolError as error:
            refusal = str(error)
        if refusal:
            peer.send([Code.FAIL, refusal])
            return
        request = Request(key, user or f"client at {peer.host}", priority, granted)
        late = f"no device of that key came free within {WAIT_SECONDS:g} s"
        peer.request = (
            request,
            asyncio.get_running_loop().call_later(WAIT_SECONDS, self._refuse, peer, late),
        )
        self.queue.request(request)

    def _end_request(self, peer: _Peer) -> None:
        if peer.request:
            request, timer = peer.request
            timer.cancel()
            self.queue.cancel(request)
            peer.request = None

    def _refuse(self, peer: _Peer, why: str) -> None:
        self._end_request(peer)
        peer.send([Code.FAIL, why])

    def _refuse_hopeless(self) -> None:
        for peer in self._peers:
            if peer.request and (why := self._hopeless(peer.request[0].key)):
                self._refuse(peer, why)

    def _hopeless(self, key: str) -> str | None:
        """Why waiting for this key is no use."""
        devices = self._devices_by_key.get(key, [])
        if any(device not in self._refusals for device in devices):
            return None
        registered = {peer.server[0] for peer in self._peers if peer.server}
        if key in registered:
            return None
        if devices:
            return f"{devices[0]} is {self._refusals[devices[0]]}"
        return f'no device has the key "{key}"; {suggestion(key, [*self._devices_by_key, *registered])}'

    def _summary(self, asker: _Peer) -> dict[str, object]:
        """Anyone may ask for it, so it shows neither the token nor one-time keys."""
        here = asker.reachable(self._host)
        servers = [peer.server for peer in self._peers if peer.server]
        servers += [
            (key, here, port)
            for device, port in self._gateway_ports.items()
            if device not in self._refusals
            for key in self._keys.get(device, ())
        ]
        free = self.queue.free()
        pending = Counter(request.key for request in self.queue.waiting())
        keys = {*self._devices_by_key, *(key for key, _, _ in servers)}
        return {
            "queue_info": {key: {"free": free[key], "pending": pending[key]} for key in sorted(keys)},
            "server_info": [{"key": f"server:{key}", "addr": [host, port]} for key, host, port in servers],
        }


async def _close_with(first: asyncio.Server, second: asyncio.Server) -> None:
    with contextlib.closing(second):
        await first.serve_forever()


def _same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), secret.encode())
