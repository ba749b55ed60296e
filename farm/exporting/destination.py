"""The folder that an export goes to. Nothing in it is replaced but an earlier export's untouched files."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from farm.core.bundle import file_sha256
from farm.core.errors import InputError

SUMS = "SHA256SUMS"


def check(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; give a folder to export to")
    listed = set((folder / SUMS).read_bytes().splitlines(keepends=True)) if _is_export(folder) else set()
    if (folder / SUMS).exists() and not listed:
        raise InputError(f"{folder} holds {SUMS}, which no export wrote; give a new or empty folder")
    for file in _files(folder):
        if not listed or not file.is_file() or _sum(file, folder) not in listed:
            raise InputError(
                f"{folder} holds {file.relative_to(folder)}, which is not as an export wrote it; "
                "give a new or empty folder"
            )


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Gives an empty draft, whose files take the place of the folder's once they are all written."""
    check(folder)
    folder.mkdir(parents=True, exist_ok=True)
    earlier = list(folder.iterdir())
    with tempfile.TemporaryDirectory(dir=folder, prefix=".draft-") as name:
        draft = Path(name)
        yield draft
        (draft / SUMS).write_bytes(b"".join(_sum(file, draft) for file in _files(draft)))
        for path in earlier:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        for path in list(draft.iterdir()):
            path.rename(folder / path.name)


def _is_export(folder: Path) -> bool:
    return (folder / SUMS).is_file() and (folder / "model/model.txt").is_file()


def _files(folder: Path) -> Iterator[Path]:
    return (
        path
        for path in folder.rglob("*")
        if (path.is_symlink() or not path.is_dir()) and path != folder / SUMS
    )


def _sum(file: Path, folder: Path) -> bytes:
    return b"%s  %s\n" % (file_sha256(file).encode(), bytes(file.relative_to(folder)))
