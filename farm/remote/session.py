"""The controller's side of `--on`: it lays the files out, runs the command, and returns its outputs."""

from __future__ import annotations

import contextlib
import os
import pty
import select
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import termios
import threading
import tty
from pathlib import Path
from typing import Any

from farm.api.discovery import find_served
from farm.core import folders
from farm.core.bundle import is_whole, store_copy
from farm.remote.frames import GREETING, Link
from farm.remote.named_files import CONTROLLERS_OPTIONS

_QUIET_SECONDS = 0.5
_NOT_EMPTY = ".farm-not-empty"
"""Stands for what the asker's folder holds, for a command that wants an empty one."""


def serve() -> int:
    sys.stdout.buffer.write(GREETING)
    sys.stdout.flush()
    # Its own reader, since Python cannot exit while a thread waits on sys.stdin.
    link = Link(os.fdopen(os.dup(0), "rb"), sys.stdout.buffer)
    folders.sources().mkdir(parents=True, exist_ok=True)
    with (
        contextlib.suppress(EOFError, BrokenPipeError),
        tempfile.TemporaryDirectory(dir=folders.cache(), prefix="on-") as root,
    ):
        asked, _ = link.receive()
        _lay_out(link, asked, root)
        status = _run(link, asked, root)
        for output in (Path(root + path) for path in asked["outputs"]):
            for file in (output, *sorted(output.rglob("*"))):
                if file.is_dir():
                    link.send("folder", path=str(file).removeprefix(root))
                elif file.is_file() and file.name != _NOT_EMPTY:
                    link.send("file", path=str(file).removeprefix(root), executable=os.access(file, os.X_OK))
                    link.send_file(file)
        link.send("exit", status=status)
        return 0
    return 1


def _lay_out(link: Link, asked: dict[str, Any], root: str) -> None:
    """Files are kept by content among the copies of runs' sources, and leave the cache as those do."""
    store = folders.sources()
    missing = [digest for digest in {file[1] for file in asked["files"]} if not is_whole(store / digest)]
    link.send("wanted", hashes=missing)
    for digest in missing:
        with tempfile.NamedTemporaryFile(dir=root) as arrived:
            link.receive_file(arrived)
            arrived.flush()
            if store_copy(store, Path(arrived.name)) != digest:
                sys.exit("a file changed while it was being sent; try again")
    for folder in (asked["folder"], *asked["folders"]):
        Path(root + folder).mkdir(parents=True, exist_ok=True)
    for folder in asked["full"]:
        Path(root + folder, _NOT_EMPTY).touch()
    for path, digest, mode in asked["files"]:
        (file := Path(root + path)).parent.mkdir(parents=True, exist_ok=True)
        os.utime(store / digest)
        if asked["arguments"][0] == ["copy"]:  # It passes on modes and hard links.
            shutil.copyfile(store / digest, file).chmod(stat.S_IMODE(mode))
        else:
            file.hardlink_to(store / digest)
    for path, target in asked["links"]:
        Path(root + path).symlink_to(target)


def _run(link: Link, asked: dict[str, Any], root: str) -> int:
    arguments = _with_own_inventory([root.join(pieces) for pieces in asked["arguments"]])
    ends = [_stream(is_terminal, asked["terminal_size"]) for is_terminal in asked["terminals"]]
    command = subprocess.Popen(
        [sys.executable, "-P", "-m", "farm", *arguments],
        cwd=root + asked["folder"],
        env={**os.environ, **_inventory_variable(arguments), **asked["variables"], "FARM_ON": ""},
        stdin=subprocess.DEVNULL,
        stdout=ends[0][1],
        stderr=ends[1][1],
    )

    def relay(stream: int, source: int) -> None:
        with contextlib.suppress(OSError):  # A terminal ends with an error.
            while data := _next_output(source, command):
                with contextlib.suppress(BrokenPipeError):
                    link.send("output", data.replace(root.encode(), b""), stream=stream)

    def pass_signals() -> None:
        with contextlib.suppress(EOFError):
            while True:
                command.send_signal(link.receive()[0]["number"])
        command.send_signal(signal.SIGTERM)

    relays = [
        threading.Thread(target=relay, args=(n, ours), daemon=True) for n, (ours, _) in enumerate(ends, 1)
    ]
    for thread in (*relays, threading.Thread(target=pass_signals, daemon=True)):
        thread.start()
    for _, theirs in ends:
        os.close(theirs)
    status = command.wait()
    for thread in relays:
        thread.join()
    return status if status >= 0 else 128 - status


def _next_output(source: int, command: subprocess.Popen[bytes]) -> bytes:
    """Something that the command started may outlive it, and hold the stream open."""
    while True:
        ended = command.returncode is not None
        if select.select([source], [], [], _QUIET_SECONDS)[0]:
            return os.read(source, 1 << 16)
        if ended:
            return b""


def _stream(is_terminal: bool, size: list[int]) -> tuple[int, int]:
    """Our end, and the command's."""
    if not is_terminal:
        return os.pipe()
    ours, theirs = pty.openpty()
    tty.setraw(theirs)
    termios.tcsetwinsize(theirs, (size[1], size[0]))
    return ours, theirs


def _with_own_inventory(arguments: list[str]) -> list[str]:
    """A relative path of the controller's own starts at the login's home folder."""
    own = arguments[: arguments.index("--")] if "--" in arguments else arguments
    for place, argument in enumerate(own):
        if place and own[place - 1] in CONTROLLERS_OPTIONS:
            arguments[place] = str(Path.home() / Path(argument).expanduser())
        elif (option := argument.partition("="))[0] in CONTROLLERS_OPTIONS and option[1]:
            arguments[place] = f"{option[0]}={Path.home() / Path(option[2]).expanduser()}"
    return arguments


def _inventory_variable(arguments: list[str]) -> dict[str, str]:
    """As after logging in, except that the running farm's inventory comes before the home folder's."""
    served, at_home = find_served(wait=False), Path.home() / "inventory.yaml"
    if chosen := os.environ.get("FARM_INVENTORY") or (served and served.inventory):
        return {"FARM_INVENTORY": str(Path.home() / chosen)}
    return {"FARM_INVENTORY": str(at_home)} if at_home.exists() or arguments[:1] == ["add"] else {}
