"""Reads the three kinds of `samples`: an .npz file, a folder with a subfolder for each class, a CSV file."""

from __future__ import annotations

import contextlib
import csv
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from farm.core.errors import BadSamples
from farm.workloads.data import conversions
from farm.workloads.data.conversions import Inputs, Sample
from farm.workloads.tensors import Array

LABELS_KEY, LABEL_COLUMN = "labels", "label"
_SEPARATORS = ",;\t"


@dataclass(frozen=True)
class Item:
    place: str
    """Where it is, to start error messages with."""
    raw: Any
    """It is what `preprocess` takes: arrays by name, a file's path, or a row's texts by column."""
    label: Any = None


@dataclass(frozen=True)
class Source:
    count: int
    items: Callable[[], Iterator[Item]]
    convert: Callable[[Any, Inputs], Sample]
    """It stands in for `preprocess` where the workload has none."""
    classes: tuple[str, ...] = ()
    """The names of a folder's classes, whose places here are the labels."""


def opened(path: Path, inputs: Inputs) -> Source:
    if path.is_dir():
        source = _folder(path)
    else:
        source = _table(path) if path.suffix.lower() == ".csv" else _stacks(path, LABELS_KEY not in inputs)
    if not source.count:
        raise BadSamples(f"{path} holds no samples")
    return source


def _stacks(path: Path, may_have_labels: bool) -> Source:
    with _archive(path) as members:
        counts = {name: (_header(member)[0] or (0,))[0] for name, member in members.items()}
    label = LABELS_KEY if may_have_labels else None
    if len(set(counts.values())) != 1 or not all(counts.values()) or set(counts) == {label}:
        found = ", ".join(f'{count} for "{name}"' for name, count in counts.items()) or "none"
        raise BadSamples(
            f"{path}: the first axis counts the samples, alike for each input, but it has {found}"
        )

    def items() -> Iterator[Item]:
        with _archive(path) as members:
            for number, arrays in enumerate(zip(*map(_rows, members.values()), strict=True)):
                named: dict[Any, Array] = dict(zip(members, arrays, strict=True))
                its_label = named.pop(label, None)
                yield Item(
                    f"{path}, sample {number}", named, None if its_label is None else its_label.tolist()
                )

    return Source(max(counts.values()), items, lambda arrays, _: arrays)


@contextlib.contextmanager
def _archive(path: Path) -> Iterator[Mapping[str, IO[bytes]]]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield {name.removesuffix(".npy"): archive.open(name) for name in archive.namelist()}
    except OSError as error:
        raise BadSamples(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise BadSamples(
            f"{path} is not an .npz file of numbers, a .csv file or a folder; write it with numpy.savez"
        ) from None


def _header(member: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    is_first_version = np.lib.format.read_magic(member) == (1, 0)
    return (np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0)(
        member
    )


def _rows(member: IO[bytes]) -> Iterator[Array]:
    """Yield an .npy file's slices along its first axis. NumPy itself would load all of them."""
    shape, by_columns, dtype = _header(member)
    if by_columns:  # No slice lies in one piece.
        whole = np.frombuffer(member.read(), dtype).reshape(shape, order="F")
        yield from (whole[number, ...] for number in range(shape[0]))
        return
    for _ in range(shape[0]):
        yield np.frombuffer(member.read(math.prod(shape[1:]) * dtype.itemsize), dtype).reshape(shape[1:])


def _folder(path: Path) -> Source:
    """A folder of files alone has no labels. Subfolders that are all named by numbers have those labels."""
    folders = [each for each in _listed(path) if each.is_dir()]
    names = tuple(folder.name for folder in folders)
    is_numbered = all(name.isdecimal() for name in names)
    labels: dict[Path, int | None] = {
        folder: int(folder.name) if is_numbered else place for place, folder in enumerate(folders)
    }

    def items() -> Iterator[Item]:
        for folder, label in (labels or {path: None}).items():
            yield from (Item(str(file), file, label) for file in _files(folder))

    return Source(sum(1 for _ in items()), items, conversions.from_file, () if is_numbered else names)


def _files(folder: Path) -> Iterator[Path]:
    for each in _listed(folder):
        yield from _files(each) if each.is_dir() else [each]


def _listed(folder: Path) -> list[Path]:
    try:
        return sorted(each for each in folder.iterdir() if not each.name.startswith("."))
    except OSError as error:
        raise BadSamples(f"cannot read {folder}: {error.strerror}") from None


def _table(path: Path) -> Source:
    def items() -> Iterator[Item]:
        rows = _lines(path)
        place, names = next(rows, ("", []))
        names = [LABEL_COLUMN if name.lower() in (LABEL_COLUMN, LABELS_KEY) else name for name in names]
        for name in (name for name in names if name and names.count(name) > 1):
            raise BadSamples(f'{place}: two columns are named "{name}"; the first line must name each')
        for place, cells in rows:
            if len(cells) != len(names):
                raise BadSamples(
                    f"{place}: it has {len(cells)} cells, but the first line has {len(names)} names"
                )
            # A column without a name is a spreadsheet's spare one, or the index that pandas writes.
            row = {name: cell for name, cell in zip(names, cells, strict=True) if name}
            if (label := row.pop(LABEL_COLUMN, None)) == "":
                raise BadSamples(f"{place}: its label is empty")
            yield Item(place, row, label)

    return Source(sum(1 for _ in items()), items, conversions.from_row)


def _lines(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield the place and the cells of each row that is not empty. The first line shows the separator."""
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            first = next((line for line in file if line.strip()), "")
            file.seek(0)
            separator = max(_SEPARATORS, key=first.count)
            reader = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=True)
            for cells in reader:
                if any(stripped := [cell.strip() for cell in cells]):
                    yield f"{path}:{reader.line_num}", stripped
    except OSError as error:
        raise BadSamples(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise BadSamples(f"{path} is not in UTF-8; save it as CSV UTF-8") from None
    except csv.Error as error:
        raise BadSamples(f"{path}:{reader.line_num}: {error}") from None
