"""Addresses as people give them on a command line."""

from __future__ import annotations

import ipaddress
from urllib.parse import urlsplit

from farm.core.errors import InputError


def parse_address(text: str, option: str) -> tuple[str, int]:
    """`HOST:PORT`, `[IPV6]:PORT`, or a port alone, which is on loopback."""
    host, _, port = text.strip().rpartition(":")
    if not (port.isdecimal() and int(port) <= 65535):
        raise InputError(f'{option} takes HOST:PORT, as in 127.0.0.1:9190, not "{text}"')
    return host.strip("[]") or "127.0.0.1", int(port)


def format_address(address: tuple[str, int]) -> str:
    host, port = address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def host_name(authority: str) -> str:
    """Return the host of `HOST` or `HOST:PORT` in lower case, or an empty string if there is none."""
    try:
        return (urlsplit(f"//{authority}").hostname or "").removesuffix(".")
    except ValueError:
        return ""


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def dialable(address: tuple[str, int]) -> tuple[str, int]:
    """A listening address as one to connect to from the same machine."""
    host, port = address
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port
