"""What the two sides say over SSH: a line of JSON, and then the bytes that it announces."""

from __future__ import annotations

import json
import threading
from pathlib import Path
from typing import IO, Any, NamedTuple

GREETING = b"farm-on 1\n"
"""Whatever comes before it was printed by the login's start-up files. It never changes, for a side that
waited for another greeting would wait for ever."""
VERSION = 2
ANNOUNCEMENT = b"farm-on version %d\n" % VERSION
"""Comes just before the greeting."""
OTHER_VERSION = "this machine and the controller have different versions of farm; install the same on both"
SESSION_ARGUMENT = "--on-behalf"
_BLOCK_BYTES = 1024 * 1024

Frame = tuple[dict[str, Any], bytes]


class Entry(NamedTuple):
    """A file, a folder or a link on the asking side."""

    path: str
    mode: int
    size: int
    modified: float
    target: str
    digest: str = ""
    """Of a file whose content the controller may ask for."""
    exact: bool = False
    """Whether it is passed on, so that its mode and a link's target must stay as they are."""


class Link:
    def __init__(self, reader: IO[bytes], writer: IO[bytes]) -> None:
        self._reader, self._writer, self._sending = reader, writer, threading.Lock()

    def send(self, kind: str, data: bytes = b"", **fields: Any) -> None:
        with self._sending:
            self._writer.write(
                json.dumps({"kind": kind, "size": len(data), **fields}).encode() + b"\n" + data
            )
            self._writer.flush()

    def receive(self) -> Frame:
        if not (line := self._reader.readline()).endswith(b"\n"):
            raise EOFError
        frame = json.loads(line)
        if len(data := self._reader.read(frame["size"])) < frame["size"]:
            raise EOFError
        return frame, data

    def send_file(self, file: Path, stopped: threading.Event | None = None) -> None:
        with file.open("rb") as content:
            while (block := content.read(_BLOCK_BYTES)) and not (stopped and stopped.is_set()):
                self.send("block", block)
        self.send("block")

    def receive_file(self, target: IO[bytes]) -> None:
        while block := self.receive()[1]:
            target.write(block)
