"""The transport over SSH. Each failure is named after its step: name, connect, host key, login."""

from __future__ import annotations

import asyncio
import contextlib
import random
import socket
import warnings
import weakref
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from farm.core.errors import FailedStep

with warnings.catch_warnings():
    # Its import warns about DSA with a current `cryptography`.
    warnings.simplefilter("ignore")
    import asyncssh

from farm.core.device import Ssh
from farm.core.errors import Unreachable
from farm.devices.host_keys import HostKey, UntrustedHost, read_known_hosts
from farm.devices.shell import Pipes

CONNECT_SECONDS = 10.0
KEEPALIVE_SECONDS = 4.0
KEEPALIVE_COUNT = 2
MAX_HOPS = 8
# sshd starts dropping logins when ten are under way, and several DeviceHosts may share one sshd.
LOGINS_AT_ONCE = 3
LOGIN_ATTEMPTS = 4

_logins: weakref.WeakValueDictionary[tuple[object, ...], asyncio.Semaphore] = weakref.WeakValueDictionary()


class _Client(asyncssh.SSHClient):
    def __init__(self) -> None:
        self.refused_key: asyncssh.SSHKey | None = None
        self.ended = asyncio.Event()
        self.error: Exception | None = None

    def validate_host_public_key(self, host: str, addr: str, port: int, key: asyncssh.SSHKey) -> bool:
        self.refused_key = key
        return False

    def connection_lost(self, exc: Exception | None) -> None:
        self.error = exc
        self.ended.set()


class SshTransport:
    def __init__(self) -> None:
        self._connections: list[asyncssh.SSHClientConnection] = []

    @classmethod
    async def open(cls, address: Ssh) -> SshTransport:
        transport = cls()
        try:
            for hop in _route(address):
                await transport._extend(hop)
        except BaseException:
            await transport.close()
            raise
        return transport

    async def shell(self) -> Pipes:
        try:
            process: asyncssh.SSHClientProcess[bytes] = await self._connections[-1].create_process(
                "exec sh", encoding=None, request_pty=False
            )
        except (asyncssh.Error, OSError) as error:
            raise Unreachable("link", f"cannot start a command: {error}") from None
        return Pipes(
            process.stdin, process.stdout, process.stderr, process.channel.abort, (OSError, asyncssh.Error)
        )

    async def lost(self) -> Unreachable:
        await self._client.ended.wait()
        return Unreachable("link", str(self._client.error or "the device closed the connection"))

    async def close(self) -> None:
        for connection in reversed(self._connections):
            connection.abort()

    async def _extend(self, hop: Ssh) -> None:
        for attempt in range(1, LOGIN_ATTEMPTS + 1):
            try:
                self._connections.append(await self._log_in(hop))
                return
            except (asyncssh.ConnectionLost, ConnectionResetError, BrokenPipeError) as error:
                if attempt == LOGIN_ATTEMPTS:
                    raise Unreachable("connect", f"{hop.host} hung up before the login ({error})") from None
                await asyncio.sleep(random.uniform(0.1, 0.5) * attempt)

    async def _log_in(self, hop: Ssh) -> asyncssh.SSHClientConnection:
        options = _options(hop)
        where = f"{options.host}:{options.port}"
        files = _known_hosts_files(hop, options)
        name = options.host_key_alias or options.host
        port = None if options.port == 22 else options.port
        client = self._client = _Client()
        try:
            known = asyncssh.import_known_hosts(read_known_hosts(files).decode(errors="replace"))
        except (OSError, ValueError) as error:
            raise Unreachable("host key", f"cannot read {files[0]}: {error}") from None
        try:
            async with _login_slot(where), asyncio.timeout(CONNECT_SECONDS):
                return await asyncssh.connect(
                    hop.host,
                    **_settings(hop),
                    tunnel=self._connections[-1] if self._connections else None,
                    known_hosts=known,
                    client_factory=lambda: client,
                    encryption_algs="^aes128-gcm@openssh.com",
                    compression_algs=["none", "zlib@openssh.com"],
                    keepalive_interval=KEEPALIVE_SECONDS,
                    keepalive_count_max=KEEPALIVE_COUNT,
                    agent_forwarding=False,
                )
        except (asyncssh.ConnectionLost, ConnectionResetError, BrokenPipeError):
            raise
        except socket.gaierror as error:
            raise Unreachable("name", f"cannot resolve {options.host}: {error.strerror}") from None
        except TimeoutError:
            raise Unreachable("connect", f"no answer from {where} within {CONNECT_SECONDS:g} s") from None
        except ConnectionRefusedError:
            raise Unreachable(
                "connect", f"{where} refused the connection. Is it on, with sshd running?"
            ) from None
        except asyncssh.HostKeyNotVerifiable as error:
            if (key := client.refused_key) is None:
                raise Unreachable("host key", f"{where}: {error}") from None
            pattern = f"[{name}]:{port}" if port else name
            text = key.export_public_key().decode().strip()
            changed = bool(known.match(name, "", port)[0])
            raise UntrustedHost(HostKey(pattern, text, key.get_fingerprint(), files[0], changed)) from None
        except asyncssh.KeyExchangeFailed as error:
            step: FailedStep = "host key" if "host key" in str(error) else "connect"
            raise Unreachable(step, f"{where} and {files[0]} have nothing in common: {error}") from None
        except asyncssh.PermissionDenied:
            raise Unreachable(
                "login", f"{where} refused {options.username}. {_login_advice(hop, options)}"
            ) from None
        except (asyncssh.Error, OSError, ValueError) as error:
            raise Unreachable("connect", f"{where}: {error}") from None


@contextlib.asynccontextmanager
async def _login_slot(where: str) -> AsyncIterator[None]:
    loop = asyncio.get_running_loop()
    slots = _logins.setdefault((loop, where), asyncio.Semaphore(LOGINS_AT_ONCE))
    await slots.acquire()
    with contextlib.ExitStack() as held:
        held.callback(slots.release)
        # Thirty devices behind a dead address must not wait out one another's time-outs.
        held.callback(loop.call_later(1.0, held.close).cancel)
        yield


def _settings(hop: Ssh) -> dict[str, Any]:
    # An encrypted key is passed over, since an agent may hold it; a refused login then names it.
    settings: dict[str, Any] = {"ignore_encrypted": True}
    if hop.port:
        settings["port"] = hop.port
    if hop.user:
        settings["username"] = hop.user
    if hop.identity_file:
        settings["client_keys"] = [str(hop.identity_file)]
    return settings


def _options(hop: Ssh) -> asyncssh.SSHClientConnectionOptions:
    """The inventory's settings over those of ~/.ssh/config."""
    try:
        return asyncssh.SSHClientConnectionOptions(host=hop.host, config=(), **_settings(hop))
    except OSError as error:
        raise Unreachable("login", f"cannot read {error.filename}: {error.strerror}") from None
    except asyncssh.KeyImportError as error:
        raise Unreachable(
            "login", f"{hop.identity_file or 'IdentityFile'} is no private key: {error}"
        ) from None
    except ValueError as error:
        raise Unreachable("name", f"~/.ssh/config: {error}") from None


def _route(address: Ssh, depth: int = 0) -> list[Ssh]:
    """Each hop is ours to open: asyncssh would give jump hosts no keepalive and not our known_hosts."""
    if depth > MAX_HOPS:
        raise Unreachable("name", f"the ProxyJump lines of ~/.ssh/config go in a circle at {address.host}")
    jumps = list(address.jump)
    if not jumps and isinstance(configured := _options(address).tunnel, str):
        for text in configured.split(","):
            url = urlsplit("ssh://" + text.strip().removeprefix("ssh://"))
            jumps.append(Ssh(url.hostname or text, url.port, url.username))
    jumps = [
        replace(
            jump,
            known_hosts=jump.known_hosts or address.known_hosts,
            identity_file=jump.identity_file or _inherited_identity(jump, address),
        )
        for jump in jumps
    ]
    return [*_route(jumps[0], depth + 1), *jumps[1:], address] if jumps else [address]


def _inherited_identity(jump: Ssh, address: Ssh) -> Path | None:
    return None if _options(jump).config.get("IdentityFile") else address.identity_file


def _known_hosts_files(hop: Ssh, options: asyncssh.SSHClientConnectionOptions) -> list[Path]:
    if hop.known_hosts:
        return [hop.known_hosts]
    configured = options.known_hosts if isinstance(options.known_hosts, list) else []
    files = [Path(name).expanduser() for name in configured if name != "/dev/null"]
    return [*(files or [Path.home() / ".ssh/known_hosts"]), Path("/etc/ssh/ssh_known_hosts")]


def _login_advice(hop: Ssh, options: asyncssh.SSHClientConnectionOptions) -> str:
    configured = options.config.get("IdentityFile")
    names = configured if isinstance(configured, list) else ["~/.ssh/id_ed25519", "~/.ssh/id_rsa"]
    for file in [hop.identity_file] if hop.identity_file else [Path(name).expanduser() for name in names]:
        try:
            asyncssh.read_private_key(file)
        except (OSError, ValueError) as error:
            if "assphrase" in str(error):
                return f"The key {file} is encrypted: load it into an agent with `ssh-add {file}`"
    return "Install your public key there with ssh-copy-id, or set `user` and `identity_file`"
