"""Addresses in one line: `user@host:port`."""

from __future__ import annotations

import ipaddress
import re

from farm.core.errors import InputError
from farm.core.lab.device import Ssh

_HOST = re.compile(r"\w[\w.%+-]*")
_BRACKETED = re.compile(r"\[([^\]]*)\](?::(.*))?")
MAX_PORT = 65535


def parse_ssh(text: str) -> Ssh:
    """`[user@]host[:port]`, where the host may be an alias from ~/.ssh/config."""
    try:
        return Ssh(*split_login(text))
    except ValueError as error:
        raise InputError(str(error)) from None


def split_login(text: str) -> tuple[str, int | None, str | None]:
    """The host, port and user."""
    login = text.strip()
    if login.startswith("ssh://"):
        login = login.removeprefix("ssh://").removesuffix("/")
    # A directory service's user names hold an @ of their own.
    user, at, address = login.rpartition("@")
    if (at and not user) or user.startswith("-") or " " in login or not login.isprintable():
        raise ValueError(f'"{text}" is not an SSH login; write user@host or user@host:port')
    if ":" in user:
        raise ValueError("a login holds no password; the farm logs in with a key or ssh-agent")
    return *split_address(address), user or None


def split_address(text: str) -> tuple[str, int | None]:
    """The host and port."""
    port: str | None
    if re.search(r"\[\d+:\d+\]", text):
        raise ValueError(f'the range in "{text}" needs one of the same length in the device\'s name')
    if bracketed := _BRACKETED.fullmatch(text):
        host, port = bracketed.groups()
    elif text.count(":") == 1:
        host, port = text.split(":")
    else:
        host, port = text, None
    if not (_HOST.fullmatch(host) or _is_ipv6(host)):
        raise ValueError(f'"{text}" is not an address; write host, host:port or [IPv6 address]:port')
    if port is None:
        return host, None
    if not (re.fullmatch("[0-9]{1,5}", port) and 1 <= int(port) <= MAX_PORT):
        raise ValueError(f'the port in "{text}" must be a number from 1 to {MAX_PORT}')
    return host, int(port)


def _is_ipv6(host: str) -> bool:
    try:
        ipaddress.IPv6Address(host)
    except ValueError:
        return False
    return True
