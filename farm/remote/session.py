"""The controller's side of `--on`: it lays the files out, runs the command, and returns its outputs."""

from __future__ import annotations

import contextlib
import os
import pty
import queue
import select
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import termios
import threading
import time
import tty
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from farm.api.discovery import find_served
from farm.core.errors import FarmError
from farm.core.system import folders, locks
from farm.core.system.asker import VARIABLE, Asker
from farm.remote.frames import ANNOUNCEMENT, GREETING, OTHER_VERSION, VERSION, Frame, Link
from farm.remote.mirror import Mirror
from farm.remote.named_files import CONTROLLERS_OPTIONS

_QUIET_SECONDS = 0.5
_PREFIX = "on-"
_STARTING_SECONDS = 60
"""How long a new session may take to lock its folder."""


def serve() -> int:
    sys.stdout.buffer.write(ANNOUNCEMENT + GREETING)
    sys.stdout.flush()
    # Its own reader, since Python cannot exit while a thread waits on sys.stdin.
    link = Link(os.fdopen(os.dup(0), "rb"), sys.stdout.buffer)
    with contextlib.suppress(EOFError, BrokenPipeError):
        asked, _ = link.receive()
        if asked.get("version") != VERSION:
            sys.exit(OTHER_VERSION)
        try:
            with _own_folder() as folder:
                status = _do(link, asked, Asker(folder))
        except (FarmError, OSError) as error:
            link.send("output", f"{error}\n".encode(errors="replace"), stream=2)
            status = 1
        link.send("exit", status=status)
        return 0
    return 1


@contextlib.contextmanager
def _own_folder() -> Iterator[Path]:
    """Give a private folder, and remove those of sessions that were killed, which hold users' files."""
    cache = folders.cache().resolve()
    for earlier in cache.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError, locks.LockHeld):
            if earlier.stat().st_mtime < time.time() - _STARTING_SECONDS:
                with locks.locked(earlier, locks.give_up_after(0)):
                    shutil.rmtree(earlier)
    with (
        tempfile.TemporaryDirectory(dir=cache, prefix=_PREFIX, ignore_cleanup_errors=True) as folder,
        locks.locked(Path(folder)),
    ):
        yield Path(folder)


def _do(link: Link, asked: dict[str, Any], asker: Asker) -> int:
    inbox, outputs = _Inbox(link), str(asker.folder / "outputs")
    mirror = Mirror(asker, link, inbox.answer, asked["profile"])
    mirror.lay_out(asked["entries"])
    mirror.serve()
    for folder in asked["output_folders"]:
        Path(outputs + folder).mkdir(parents=True, exist_ok=True)
    status = _run(link, inbox, asked, asker, {"files": asker.root, "outputs": outputs})
    mirror.stop()
    for output in asked["outputs"]:
        if (made := Path(outputs + output)).exists():
            link.send("result", path=output)
            _send(link, made, ".")
            link.send("end")
    return status


class _Inbox:
    """Reads all that the asking side sends, so that a signal gets through in the middle of a file."""

    def __init__(self, link: Link) -> None:
        self.signals: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._answers: queue.Queue[Frame | None] = queue.Queue(4)
        threading.Thread(target=self._read, args=(link,), daemon=True).start()

    def answer(self) -> Frame:
        if (frame := self._answers.get()) is None:
            self._answers.put(None)
            raise EOFError
        return frame

    def _read(self, link: Link) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                if (frame := link.receive())[0]["kind"] == "signal":
                    self.signals.put(frame[0]["number"])
                else:
                    self._answers.put(frame)
        self.signals.put(signal.SIGTERM)
        self._answers.put(None)


def _send(link: Link, path: Path, inner: str) -> None:
    mode = path.lstat().st_mode
    if stat.S_ISLNK(mode):
        link.send("link", path=inner, target=os.readlink(path))  # noqa: PTH115 (as it is spelt)
    elif stat.S_ISDIR(mode):
        link.send("folder", path=inner, mode=mode)
        for each in sorted(path.iterdir()):
            _send(link, each, f"{inner}/{each.name}")
    else:
        link.send("file", path=inner, mode=mode)
        link.send_file(path)


def _run(link: Link, inbox: _Inbox, asked: dict[str, Any], asker: Asker, roots: dict[str, str]) -> int:
    arguments = _with_own_inventory(
        [first + roots[rest[0]] + rest[1] if rest else first for first, *rest in asked["arguments"]]
    )
    own = {"FARM_ON": "", VARIABLE: str(asker.folder)}
    ends = [_stream(is_terminal, asked["terminal_size"]) for is_terminal in asked["terminals"]]
    command = subprocess.Popen(
        [sys.executable, "-P", "-m", "farm", *arguments],
        cwd=asker.root + asked["folder"],
        env={**os.environ, **_inventory_variable(arguments), **asked["variables"], **own},
        umask=asked["umask"] if asked["outputs"] else -1,
        stdin=subprocess.DEVNULL,
        stdout=ends[0][1],
        stderr=ends[1][1],
    )

    def relay(stream: int, source: int) -> None:
        with contextlib.suppress(OSError):  # A terminal ends with an error.
            while data := _next_output(source, command):
                for root in roots.values():
                    data = data.replace(os.fsencode(root), b"")
                with contextlib.suppress(BrokenPipeError):
                    link.send("output", data, stream=stream)

    def pass_signals() -> None:
        while True:
            command.send_signal(inbox.signals.get())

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
