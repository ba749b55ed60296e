"""Copies to and from a device, as `cp -RH` does: a link is followed only if it is the source itself."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import shlex
import stat
import tarfile
import tempfile
from pathlib import Path
from typing import IO

from farm.core.errors import FarmError
from farm.core.lab.device import Device
from farm.core.system.placing import Placer, landing_name, wants_folder
from farm.devices import commands
from farm.devices.console import Console, ScriptFailed
from farm.devices.files import BLOCK_BYTES
from farm.devices.shell import ANSWER_SECONDS, Transport, quote_path

_GREW = "file changed as we read it"
_PADDED = re.compile(r"^tar: (.*): (?:File shrank by|Read error at) ", re.MULTILINE)

# The device's side of farm/core/system/placing.py. All arrives in a draft first, and is then renamed into
# place.
_PLACING = """
    fail() { echo "$1" >&2; return 1; }
    place() {
        if [ -L "$1" ] || [ ! -d "$1" ]; then place_file "$1" "$2"
        elif [ -L "$2" ] || { [ -e "$2" ] && [ ! -d "$2" ]; }; then
            fail "$2 is not a folder, so a folder cannot replace it"
        elif [ -d "$2" ]; then (merge "$1" "$2")
        elif [ -w "$1" ]; then mv "$1" "$2"
        else chmod u+w "$1" && mv "$1" "$2" && chmod u-w "$2"
        fi
    }
    merge() {
        chmod u+rwx "$1"
        status=0
        for each in "$1"/* "$1"/.[!.]* "$1"/..?*; do
            if [ -e "$each" ] || [ -L "$each" ]; then place "$each" "$2/${each##*/}" || status=1; fi
        done
        return $status
    }
    place_file() {
        if [ -L "$1" ] && [ -L "$2" ]; then rm "$2" && mv "$1" "$2"
        elif [ -d "$2" ]; then fail "$2 is a folder, which a file cannot replace"
        elif [ -L "$1" ] || [ ! -f "$1" ]; then mv -f "$1" "$2"
        elif [ -f "$2" ]; then (replace "$1" "$(readlink -f "$2")")
        elif [ -e "$2" ]; then cat "$1" >"$2"
        elif [ -L "$2" ]; then fail "$2 is a link to nothing, which is not written through"
        else (beside "$1" "$2" && mv "$new" "$2")
        fi
    }
    # A link or a mount can lead to another disk, and a move to there is not done in one step.
    beside() {
        new=$(mktemp "${2%/*}/.farm-XXXXXX") || exit
        trap 'rm -f "$new"' EXIT
        mv -f "$1" "$new"
    }
    replace() {
        [ -w "$2" ] || fail "$2: Permission denied" || exit
        chmod 600 "$1" && beside "$1" "$2" || exit
        chown "$(stat -c %u:%g "$2")" "$new" 2>/dev/null ||
            fail "$2 would lose its owner or its group; remove it first" || exit
        # Only GNU's cp can carry an access control list over.
        cp --attributes-only --preserve=mode "$2" "$new" 2>/dev/null ||
            chmod "$(stat -c %a "$2")" "$new" || exit
        mv -f "$new" "$2"
    }
"""
# A file is read as a stream, since tar trusts a size, and those in /proc and /sys are false.
_PACKING = """
    export LC_ALL=C
    from={source}
    if [ -d "$from" ]; then cd "$from" && echo folder && tar -cf - .
    elif [ -f "$from" ] || [ ! -e "$from" ]; then stat -L -c %a "$from" && cat "$from"
    else echo "$from is neither a file nor a folder" >&2; exit 1
    fi"""


async def put(transport: Transport, source: str | Path, destination: str) -> None:
    """Copy into a folder that exists, or else under that name."""
    text = f"""{_PLACING}
        to={quote_path(destination)} name={shlex.quote(landing_name(str(source)))}
        {'mkdir -p "$to" || exit' if wants_folder(destination) else ""}
        if [ -d "$to" ]; then near=$to to=$to/${{name:-.}}; else near=$(dirname "$to"); fi
        if [ -d "$to" ]; then near=$to
        elif [ -f "$to" ]; then near=$(dirname "$(readlink -f "$to")")
        elif [ -e "$to" ]; then near=${{TMPDIR:-/tmp}}
        fi
        [ -d "$near" ] || fail "$near: no such folder" || exit
        draft=$(mktemp -d "$near/.farm-XXXXXX") || exit
        trap 'chmod -R u+rwx "$draft"; rm -rf "$draft"' EXIT
        trap exit HUP INT TERM PIPE
        tar -C "$draft" -xmpof - || exit
        [ -e "$draft/whole" ] || fail "the upload was cut short" || exit
        """
    with tempfile.TemporaryFile() as packed, contextlib.closing(Console(transport)) as console:
        try:
            mask = await console.login_umask()
            read_only = await asyncio.to_thread(_pack, source, mask, packed)
            text += "".join(f'chmod u-w "$draft"/{shlex.quote(name)}\n' for name in read_only)
            text += 'place "$draft/it" "$to"'
            blocks = iter(lambda: packed.read(BLOCK_BYTES), b"")
            await console.feed(f"umask {mask:03o}\n{text}", blocks, 10 * ANSWER_SECONDS)
        except ScriptFailed as error:
            raise FarmError(str(error)) from None


async def get(transport: Transport, device: Device, source: str, destination: Path) -> None:
    """Copy as `put` does, the other way."""
    said = bytearray()
    with tempfile.TemporaryFile() as packed:
        command = _PACKING.format(source=quote_path(source))
        status = await commands.run(transport, device, command, packed.write, said.extend)
        lines = said.decode(errors="replace").splitlines()
        # A log that grows meanwhile is copied as far as it had come.
        problems = [line for line in lines if _GREW not in line] if status else []
        if status > 1 or (status and not lines):
            problems = problems or [f"reading it ended with the status {status}"]
        packed.seek(0)
        kind = packed.readline(16).strip()
        if kind != b"folder" and (problems or not re.fullmatch(b"[0-7]+", kind)):
            raise FarmError(" ".join(problems) or "what the device sent cannot be unpacked")
        placer = Placer(destination, "" if source.rstrip("/") == "~" else landing_name(source))
        if kind == b"folder":
            await asyncio.to_thread(_unpack, packed, placer, problems)
        else:
            await asyncio.to_thread(placer.file, ".", int(kind, 8), packed)
    if problems := problems + placer.problems:
        raise FarmError(("copied only in part: " if kind == b"folder" else "") + "; ".join(problems))


def _pack(source: str | Path, mask: int, packed: IO[bytes]) -> list[str]:
    """Return the read-only folders. They are packed as writable, or BusyBox's tar could not fill them."""
    read_only: list[str] = []

    def add(path: Path, name: str) -> None:
        found, member = path.lstat(), tarfile.TarInfo(name)
        member.mode = found.st_mode & 0o777 & ~mask
        if stat.S_ISREG(found.st_mode):
            member.size = found.st_size
            with path.open("rb") as content:
                archive.addfile(member, content)
            return
        if stat.S_ISLNK(found.st_mode):
            member.type, member.linkname = tarfile.SYMTYPE, os.readlink(path)  # noqa: PTH115 (as it is spelt)
        elif stat.S_ISDIR(found.st_mode):
            read_only.extend([] if member.mode & stat.S_IWUSR else [name])
            member.type, member.mode = tarfile.DIRTYPE, member.mode | stat.S_IWUSR
        else:
            raise FarmError(f"{path} is neither a file, a folder nor a link")
        archive.addfile(member)
        for each in sorted(path.iterdir()) if member.isdir() else ():
            add(each, f"{name}/{each.name}")

    with tarfile.open(fileobj=packed, mode="w", format=tarfile.GNU_FORMAT) as archive:
        add(Path(source).resolve(), "it")
        archive.addfile(tarfile.TarInfo("whole"))  # tar can take a stream that is cut short for a whole one.
    packed.seek(0)
    return read_only


def _unpack(packed: IO[bytes], placer: Placer, problems: list[str]) -> None:
    padded = set(_PADDED.findall("\n".join(problems)))  # tar fills up with zeros what it could not read.
    try:
        with tarfile.open(fileobj=packed, mode="r:") as archive:
            for member in archive:
                if member.isdir():
                    placer.folder(member.name, member.mode)
                elif member.issym():
                    placer.link(member.name, member.linkname)
                elif (content := archive.extractfile(member)) is None:
                    problems.append(f"{member.name} is neither a file, a folder nor a link")
                elif member.name not in padded:
                    placer.file(member.name, member.mode, content)
    except (tarfile.TarError, KeyError) as error:
        problems.append(f"what the device sent cannot be unpacked: {error}")
    finally:
        placer.finish()
