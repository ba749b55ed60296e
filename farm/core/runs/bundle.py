"""A set of files named by its content, so that a device is sent it once."""

from __future__ import annotations

import hashlib
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from farm.core.system.drafts import draft_in


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class BundleFile:
    name: str
    size: int
    sha256: str


@dataclass(frozen=True)
class Bundle:
    files: tuple[BundleFile, ...]

    @classmethod
    def of(cls, paths: Iterable[Path]) -> Bundle:
        return cls(tuple(BundleFile(p.name, p.stat().st_size, file_sha256(p)) for p in sorted(paths)))

    @property
    def digest(self) -> str:
        listing = "".join(f"{file.sha256} {file.name}\n" for file in self.files)
        return hashlib.sha256(listing.encode()).hexdigest()[:32]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


@dataclass(frozen=True)
class Wheel:
    """Files to take out of a package."""

    requirement: str
    libraries: tuple[str, ...]
    sha256: Mapping[str, str]
    """By architecture."""
    licenses: tuple[str, ...] = ()


def store_copy(folder: Path, source: Path) -> str:
    """Copy a file into `folder` under its SHA-256, and return that. The source may change meanwhile."""
    folder.mkdir(parents=True, exist_ok=True)
    with draft_in(folder) as draft:
        shutil.copyfile(source, draft)
        return draft.replace(folder / file_sha256(draft)).name


def is_whole(copy: Path) -> bool:
    """Say whether a file that is named by its SHA-256 is there, and still has that content."""
    return copy.is_file() and file_sha256(copy) == copy.name
