"""Artifacts between Ray nodes, which share no disk. They travel in pieces, to bound memory."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from farm.core.errors import ArtifactLost, Unreachable
from farm.core.runs.artifact import EXPECTED, Artifact
from farm.core.runs.bundle import file_sha256
from farm.core.system import folders
from farm.core.system.eviction import evict

PIECE_BYTES = 16 * 1024 * 1024
LIMIT_BYTES = 4 * 1024**3


@dataclass(frozen=True)
class Piece:
    folder: str
    name: str
    transfer: str
    data: bytes
    last: bool


def pieces(artifact: Artifact) -> Iterator[Piece]:
    transfer = secrets.token_hex(4)
    try:
        for name in _names(artifact):
            with (artifact.folder / name).open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                for start in range(0, max(size, 1), PIECE_BYTES):
                    last = start + PIECE_BYTES >= size
                    yield Piece(_folder(artifact).name, name, transfer, file.read(PIECE_BYTES), last)
    except OSError as error:
        raise ArtifactLost(f"{error.filename} has left the cache") from None


def store(piece: Piece) -> None:
    folder = _root() / piece.folder
    part = folder / f"{piece.name}.{piece.transfer}"
    try:
        if not folder.exists():
            folder.mkdir(parents=True, exist_ok=True)
            evict(_root().iterdir(), LIMIT_BYTES, _remove)
        with part.open("ab") as file:
            file.write(piece.data)
        if piece.last:
            part.replace(folder / piece.name)
    except OSError as error:
        raise Unreachable("disk", f"the site's node cannot write {folder}: {error.strerror}") from None


def received(artifact: Artifact, rehash: bool) -> Artifact | None:
    """The artifact as it lies on this node, if it is all here."""
    folder = _folder(artifact)
    try:
        sizes = {name: (folder / name).stat().st_size for name in _names(artifact)}
        if rehash and any(file_sha256(folder / f.name) != f.sha256 for f in artifact.bundle.files):
            return None
        os.utime(folder)
    except OSError:
        return None
    whole = all(sizes[file.name] == file.size for file in artifact.bundle.files)
    return replace(artifact, folder=folder) if whole else None


def _names(artifact: Artifact) -> list[str]:
    return [file.name for file in artifact.bundle.files] + ([EXPECTED] if artifact.reference else [])


def _root() -> Path:
    return folders.cache() / "received"


def _folder(artifact: Artifact) -> Path:
    return _root() / f"{artifact.key[:32]}-{artifact.bundle.digest}-{artifact.build_id}"


def _remove(folder: Path) -> bool:
    shutil.rmtree(folder, ignore_errors=True)
    return True
