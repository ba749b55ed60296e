"""What the two sides say over SSH: a line of JSON, and then the bytes that it announces."""

from __future__ import annotations

import json
import threading
from pathlib import Path
from typing import IO, Any

GREETING = b"farm-on 1\n"
"""Whatever comes before it was printed by the login's start-up files."""
SESSION_ARGUMENT = "--on-behalf"
_BLOCK_BYTES = 1024 * 1024


class Link:
    def __init__(self, reader: IO[bytes], writer: IO[bytes]) -> None:
        self._reader, self._writer, self._sending = reader, writer, threading.RLock()

    def send(self, kind: str, data: bytes = b"", **fields: Any) -> None:
        with self._sending:
            self._writer.write(
                json.dumps({"kind": kind, "size": len(data), **fields}).encode() + b"\n" + data
            )
            self._writer.flush()

    def receive(self) -> tuple[dict[str, Any], bytes]:
        if not (line := self._reader.readline()).endswith(b"\n"):
            raise EOFError
        frame = json.loads(line)
        if len(data := self._reader.read(frame["size"])) < frame["size"]:
            raise EOFError
        return frame, data

    def send_file(self, file: Path) -> None:
        with self._sending, file.open("rb") as content:
            while block := content.read(_BLOCK_BYTES):
                self.send("block", block)
            self.send("block")

    def receive_file(self, target: IO[bytes]) -> None:
        while block := self.receive()[1]:
            target.write(block)
