"""A user's own commands on a device."""

from __future__ import annotations

import contextlib
import secrets
import shlex
from collections.abc import Callable

from farm.core.errors import Unreachable
from farm.core.lab.device import Device
from farm.devices.install import exports
from farm.devices.shell import Script, Transport

Listener = Callable[[bytes], object]

# A hang-up ends the command and all that it started, so that nothing outlasts the lease.
_WATCHED = """
    PATH=$PATH:/usr/bin:/bin
    exec 3<&0
    (read -r _ <&3; kill -KILL 0) >/dev/null 2>&1 &
    (eval {command}) </dev/null 3<&-
    printf '\\000{mark}%s\\n' $?
    exec >&- 2>&-
    wait"""


async def run(transport: Transport, device: Device, command: str, out: Listener, err: Listener) -> int:
    """With the device's `env`, in the login's home folder. Returns the exit status."""
    word = secrets.token_hex(8)
    mark, held = b"\0" + word.encode(), b""
    text = exports(device) + _WATCHED.format(command=shlex.quote(command), mark=word)
    with contextlib.closing(await Script.start(transport, text)) as script:
        script.on_stderr = err
        while data := await script.read():
            output, found, status = (held + data).partition(mark)
            start = (
                len(output)
                if found or not mark.startswith(output[output.rfind(b"\0") :])
                else output.rfind(b"\0")
            )
            out(output[:start])
            held = output[start:] + found + status
            number, ended, _ = status.partition(b"\n")  # What it left running may print on.
            if ended:
                await script.end()
                return int(number)
    raise Unreachable("link", "the link to the device was lost")
