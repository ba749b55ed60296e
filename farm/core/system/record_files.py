"""A file of pickled values that is written one value at a time, and read without loading the others."""

from __future__ import annotations

import array
import contextlib
import hashlib
import os
import pickle
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from farm.core.errors import ArtifactLost
from farm.core.system.drafts import draft_in

_HEADER = struct.Struct("<QI")
"""It stands before each value, with its length and its CRC."""
_PLACE = struct.Struct("<Q")
"""The file ends with where each value begins, from the last value to the first."""


class Draft(contextlib.ExitStack):
    """A file that is being written. Unless it is renamed, it is removed when the block ends."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        folder.mkdir(parents=True, exist_ok=True)
        self.digest = hashlib.sha256()
        self._places = array.array("Q")
        self._path = self.enter_context(draft_in(folder))
        self._file = self.enter_context(self._path.open("wb"))

    def add(self, value: object) -> None:
        pickled = pickle.dumps(value)
        self._places.append(self._file.tell())
        self.digest.update(pickled)
        self._file.writelines((_HEADER.pack(len(pickled), zlib.crc32(pickled)), pickled))

    def ended(self) -> Path:
        """Complete the file, and return its path."""
        self._file.writelines(map(_PLACE.pack, reversed(self._places)))
        self._file.close()
        return self._path


def write(folder: Path, values: Iterable[object], name: str | None = None) -> str:
    """Write a file of the values, and return its name, which unless it is given is their SHA-256."""
    with Draft(folder) as draft:
        for value in values:
            draft.add(value)
        return draft.ended().replace(folder / (name or draft.digest.hexdigest())).name


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Callable[[int], Any]]:
    """Give what reads a value by its number. A damaged file is removed, so that it is made again."""
    lost = ArtifactLost("its samples have left the cache since the run began; run again")
    try:
        file = path.open("rb")
        os.utime(path)  # Marks it as used, for eviction.
    except OSError:
        raise lost from None

    def read(number: int) -> Any:
        with contextlib.suppress(OSError, struct.error, OverflowError, ValueError):
            end = file.seek(-_PLACE.size * (number + 1), os.SEEK_END)
            file.seek(_PLACE.unpack(file.read(_PLACE.size))[0])
            length, crc = _HEADER.unpack(file.read(_HEADER.size))
            if zlib.crc32(pickled := file.read(min(length, end))) == crc and length:
                return pickle.loads(pickled)
        path.unlink(missing_ok=True)
        raise lost

    with file:
        yield read


def read(path: Path, numbers: Iterable[int]) -> Iterator[Any]:
    with opened(path) as value:
        yield from map(value, numbers)
