"""A user's own commands and files on a device."""

from __future__ import annotations

import asyncio
import contextlib
import os
import posixpath
import secrets
import shlex
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import IO

from farm.core.device import Device
from farm.core.errors import FarmError, Unreachable
from farm.devices.console import Console, ScriptFailed
from farm.devices.files import BLOCK_BYTES
from farm.devices.install import exports
from farm.devices.shell import ANSWER_SECONDS, Script, Transport, quote_path

Listener = Callable[[bytes], object]

_GREW = "file changed as we read it"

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


async def put(transport: Transport, source: Path, destination: str) -> None:
    """As `cp -r`: into a folder that exists, or else under that name."""
    name = Path(os.path.abspath(source)).name  # noqa: PTH100 (`resolve` would name a link's target)
    text = f"""
        to={quote_path(destination)}
        case $to in */) mkdir -p "$to" || exit;; esac
        [ ! -d "$to" ] || to=$to/{shlex.quote(name)}
        draft=$(mktemp -d "$(dirname "$to")/.farm-XXXXXX") || exit
        trap 'rm -rf "$draft"' EXIT
        tar -C "$draft" -xpof - || exit
        if [ ! -d "$to" ]; then mv -f "$draft/it" "$to"
        elif [ -d "$draft/it" ]; then cp -Rp "$draft/it/." "$to"
        else echo "$to is a folder, which a file cannot replace" >&2; exit 1
        fi"""
    with tempfile.TemporaryFile() as packed, contextlib.closing(Console(transport)) as console:
        with tarfile.open(fileobj=packed, mode="w") as archive:
            await asyncio.to_thread(archive.add, source.resolve(), "it")
        packed.seek(0)
        try:
            await console.feed(text, iter(lambda: packed.read(BLOCK_BYTES), b""), 10 * ANSWER_SECONDS)
        except ScriptFailed as error:
            raise FarmError(str(error)) from None


async def get(transport: Transport, device: Device, source: str, destination: Path) -> None:
    """As `put`, the other way."""
    folder, name = posixpath.split(source.rstrip("/"))
    if name in ("", "..") or (folder, name) == ("", "~"):  # It has no name to land under.
        folder, name = source, "."
    elif source.startswith("/"):
        folder = folder or "/"
    command = f"LC_ALL=C tar -C {quote_path(folder or '.')} -chf - {shlex.quote(f'./{name}')}"
    said = bytearray()
    with tempfile.TemporaryFile() as packed:
        status = await run(transport, device, command, packed.write, said.extend)
        # A log that grows meanwhile is copied as far as it had come.
        lines = [line for line in said.decode(errors="replace").splitlines() if _GREW not in line]
        complaint = " ".join(lines) if said else f"tar ended with the status {status}"
        packed.seek(0)
        if not any(packed.read(tarfile.BLOCKSIZE)):
            raise FarmError(complaint)
        packed.seek(0)
        target = destination / name if destination.is_dir() else destination
        await asyncio.to_thread(_unpack, packed, name, target.resolve())
    if status and complaint:
        raise FarmError(f"copied only in part: {complaint}")


def _unpack(packed: IO[bytes], name: str, target: Path) -> None:
    """A device can write nowhere but under `target`."""

    def renamed(member: tarfile.TarInfo, folder: str) -> tarfile.TarInfo | None:
        inner = PurePosixPath(member.name).relative_to(name)
        if ".." in inner.parts or not (member.isfile() or member.isdir() or member.islnk()):
            return None
        link = member.islnk() and str(target.name / PurePosixPath(member.linkname).relative_to(name))
        return tarfile.data_filter(member.replace(name=str(target.name / inner), linkname=link or ""), folder)

    try:
        with tarfile.open(fileobj=packed) as archive:
            archive.extractall(target.parent, filter=renamed)
    except (tarfile.TarError, ValueError) as error:
        raise FarmError(f"what the device sent cannot be unpacked: {error}") from None
