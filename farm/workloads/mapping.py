"""Keeps large arrays in mapped files, so that a build holds only the weights that it is working on.

A mapped page counts as the process's memory once it has been read. `release` gives all such pages back, and
any that is read again comes from its file.
"""

from __future__ import annotations

import mmap
import os
import tempfile
import weakref
from pathlib import Path
from typing import IO, Any

import numpy as np

from farm.core.system import folders
from farm.workloads.tensors import Array

LARGE_BYTES = 1 << 20
ALIGNMENT = 64
"""TVM takes an array without a copy only at a multiple of this."""
_SEGMENT_BYTES = 256 << 20
"""Arrays share files of this size, since each mapping holds a descriptor."""
_PART_BYTES = 16 << 20

_mappings: weakref.WeakValueDictionary[object, mmap.mmap] = weakref.WeakValueDictionary()


class _Segment:
    def __init__(self, size: int) -> None:
        # Not in /tmp, which may be memory itself.
        folders.cache().mkdir(parents=True, exist_ok=True)
        self.file = tempfile.TemporaryFile(dir=folders.cache())  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self.file.truncate(size)
        self.mapping = _mappings[object()] = mmap.mmap(self.file.fileno(), size, access=mmap.ACCESS_COPY)
        self.used = 0


_open_segments: list[_Segment] = []
os.register_at_fork(after_in_child=_open_segments.clear)  # Two processes would write to the same place.


def view(file: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Return the array that lies in a file, which must not change for as long as that is used."""
    status = file.stat()
    if (mapping := _mappings.get(key := (status.st_dev, status.st_ino))) is None:
        with file.open("rb") as opened:
            mapping = _mappings[key] = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_COPY)
    return np.ndarray(shape, dtype, mapping, offset)


def spilled(array: Array) -> Array:
    """Return a large array's values in a mapped file, in order and aligned. They must not be changed."""
    if array.nbytes < LARGE_BYTES or array.dtype.hasobject or _is_mapped(array):
        return array
    if not _open_segments or _open_segments[0].used + array.nbytes > len(_open_segments[0].mapping):
        _open_segments[:] = [_Segment(max(array.nbytes, _SEGMENT_BYTES))]
    segment, start = _open_segments[0], _open_segments[0].used
    segment.file.seek(start)
    write(array, segment.file)
    segment.used += array.nbytes + -array.nbytes % mmap.PAGESIZE
    return np.ndarray(array.shape, array.dtype, segment.mapping, start)


def write(array: Array, file: IO[bytes]) -> None:
    """Append an array's values to an open file, without a second copy of them all."""
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    for part in np.nditer(array, flags, order="C", buffersize=_PART_BYTES // array.itemsize):
        file.write(np.ascontiguousarray(part).view(np.uint8).data)
    if array.nbytes >= LARGE_BYTES:
        file.flush()
        release()


def release() -> None:
    for mapping in list(_mappings.values()):
        mapping.madvise(mmap.MADV_DONTNEED)


def _is_mapped(array: Array) -> bool:
    start = array.ctypes.data
    ranges = ((np.frombuffer(each, np.uint8).ctypes.data, len(each)) for each in list(_mappings.values()))
    is_plain = array.flags.c_contiguous and array.flags.writeable and start % ALIGNMENT == 0
    return is_plain and any(0 <= start - first < size for first, size in ranges)
