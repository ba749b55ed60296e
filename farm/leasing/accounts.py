"""Which account of this machine holds the other end of a TCP connection."""

from __future__ import annotations

import ipaddress
import socket
import struct

from farm.leasing.client import Address

# The names and layouts are those of sock_diag(7).
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_TCP_LISTEN = 10
_ANY = 0xFFFFFFFF
_HEADER = struct.Struct("=IHHII")
_REQUEST = struct.Struct("=BBxxI")
_SOCKET_ID = struct.Struct("!HH16s16sIII")
_STATE_UID_INODE = struct.Struct(f"=xBxx{_SOCKET_ID.size}x12xII")


def uid_of(peer: Address, own: Address) -> int | None:
    """Return the user id that owns the socket at `peer`, or None if no open socket here has that address.

    TCP has no SO_PEERCRED, and /proc/net/tcp lists every socket at a hundred times the cost.
    """
    source, destination = ipaddress.ip_address(peer[0]), ipaddress.ip_address(own[0])
    family = socket.AF_INET if source.version == 4 else socket.AF_INET6
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, _ANY)
    request += _SOCKET_ID.pack(peer[1], own[1], source.packed, destination.packed, 0, _ANY, _ANY)
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(header + request)
        answer = kernel.recv(4096, socket.MSG_DONTWAIT)
    if _HEADER.unpack_from(answer)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    state, uid, inode = _STATE_UID_INODE.unpack_from(answer, _HEADER.size)
    # A closed socket has no inode and reads as root's. In place of one that is gone, a listener may answer.
    return int(uid) if inode and state != _TCP_LISTEN else None
