"""The transport over SSH. Each failure is named after its step: name, connect, host key, login."""

from __future__ import annotations

import asyncio
import contextlib
import math
import random
import socket
import time
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from farm.core.errors import FailedStep

with warnings.catch_warnings():
    # Its import warns about DSA with a current `cryptography`.
    warnings.simplefilter("ignore")
    import asyncssh
    from asyncssh.config import SSHClientConfig

from farm.core.errors import Unreachable
from farm.core.lab.device import Ssh
from farm.devices.host_keys import HostKey, UntrustedHost, read_known_hosts
from farm.devices.shell import Pipes
from farm.devices.slots import Slots

CONNECT_SECONDS = 10.0
KEEPALIVE_SECONDS = 4.0
KEEPALIVE_COUNT = 2
MAX_HOPS = 8
# sshd starts dropping logins when ten are under way, and several DeviceHosts may share one sshd.
LOGINS_AT_ONCE = 3
LOGIN_ATTEMPTS = 4
SESSION_ATTEMPTS = 10
# OpenSSH holds each refusal against an address for this long, and locks it out once that adds up to 15 s.
REFUSAL_SECONDS = 5.0

# Conditions of a `Match` in ~/.ssh/config that OpenSSH 10 has, and on which asyncssh would refuse the file.
_MATCHED = {"version": "asyncssh", "sessiontype": "exec", "command": "exec sh"}
_match_value = SSHClientConfig._match_val
SSHClientConfig._match_val = lambda self, match: _MATCHED.get(match) or _match_value(self, match)  # type: ignore[method-assign]

_logins = Slots(LOGINS_AT_ONCE, longest_seconds=1.0)
_refused_at: dict[Ssh, float] = {}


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
            *jumps, device = _route(address)
            try:
                for jump in jumps:
                    await transport._extend(jump)
            except Unreachable as error:
                if error.step != "connect":
                    raise
                raise Unreachable("connect", f"the jump host: {error.detail}", may_be_up=True) from None
            await transport._extend(device)
        except BaseException:
            await transport.close()
            raise
        return transport

    def expect_answers_every(self, seconds: float) -> None:
        for connection in self._connections:
            connection.set_keepalive(max(seconds, KEEPALIVE_SECONDS), KEEPALIVE_COUNT)

    async def shell(self) -> Pipes:
        try:
            process = await self._start_sh()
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

    async def _start_sh(self) -> asyncssh.SSHClientProcess[bytes]:
        """Dropbear 2022.83 closes a channel that has no command yet whenever another's command ends."""
        for attempts_left in reversed(range(SESSION_ATTEMPTS)):
            try:
                return await self._connections[-1].create_process("exec sh", encoding=None, request_pty=False)
            except asyncssh.ChannelOpenError as error:
                if error.code != asyncssh.OPEN_REQUEST_SESSION_FAILED or not attempts_left:
                    raise
        raise AssertionError

    async def _extend(self, hop: Ssh) -> None:
        for attempt in range(1, LOGIN_ATTEMPTS + 1):
            try:
                self._connections.append(await self._log_in(hop))
                return
            except (asyncssh.ConnectionLost, ConnectionResetError, BrokenPipeError) as error:
                if attempt == LOGIN_ATTEMPTS:
                    why = f"{hop.host} hung up before the login ({error}), as sshd does after refused logins"
                    raise Unreachable("connect", why, may_be_up=True) from None
                await asyncio.sleep(random.uniform(0.1, 0.5) * attempt)

    async def _log_in(self, hop: Ssh) -> asyncssh.SSHClientConnection:
        options = _options(hop)
        where = f"{options.host}:{options.port}"
        files = _known_hosts_files(hop, options)
        name = options.host_key_alias or options.host
        port = None if options.port == 22 else options.port
        client = self._client = _Client()
        try:
            known = _known_hosts(read_known_hosts(files).decode(errors="replace"))
        except OSError as error:
            raise Unreachable("host key", f"cannot read {files[0]}: {error}") from None
        try:
            async with _logins.taken(where), asyncio.timeout(CONNECT_SECONDS):
                if time.monotonic() - _refused_at.get(hop, -math.inf) < REFUSAL_SECONDS:
                    raise _refusal(hop, options)
                return await asyncssh.connect(
                    hop.host,
                    **_settings(hop),
                    agent_identities=await _agent_keys(hop, options),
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
            raise Unreachable(
                step, f"{where} and {files[0]} have nothing in common: {error}", may_be_up=True
            ) from None
        except asyncssh.PermissionDenied:
            _refused_at[hop] = time.monotonic()
            raise _refusal(hop, options) from None
        except (asyncssh.Error, OSError, ValueError) as error:
            if "too many authentication failures" in str(error).lower():
                _refused_at[hop] = time.monotonic()
                why = f"{where} refused {options.username} after too many keys. Set `identity_file`"
                raise Unreachable("login", why) from None
            raise Unreachable("connect", f"{where}: {error}") from None


def _refusal(hop: Ssh, options: asyncssh.SSHClientConnectionOptions) -> Unreachable:
    who = f"{options.host}:{options.port} refused {options.username}"
    return Unreachable("login", f"{who}. {_login_advice(hop, options)}")


def _known_hosts(text: str) -> asyncssh.SSHKnownHosts:
    """As OpenSSH does, it passes over a line that it cannot read."""
    known = asyncssh.SSHKnownHosts()
    for line in text.splitlines():
        with contextlib.suppress(ValueError):
            known.load(line)
    return known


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


async def _agent_keys(hop: Ssh, options: asyncssh.SSHClientConnectionOptions) -> Any:
    """A server allows six tries, so an agent's other keys are offered only if `identity_file` is unusable."""
    if hop.identity_file is None:
        return ()
    if options.client_keys:
        return [key.public_data for key in options.client_keys]
    with contextlib.suppress(OSError, ValueError):
        wanted = [asyncssh.read_public_key(f"{hop.identity_file}.pub").public_data]
        async with asyncssh.connect_agent(options.agent_path or "") as agent:
            if await agent.get_keys(wanted):
                return wanted
    return ()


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
