"""Puts files from another machine where `cp -r` would put them, each whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from farm.core.errors import FarmError
from farm.core.system.drafts import draft_in

_PERMISSIONS = 0o777
FOREIGN_LINK_TIME = 0
"""The date of a link that another machine sent, which tells it from a link that the user made."""


def landing_name(source: str) -> str:
    """Return the name that a source takes inside a folder. It is empty for `d/.`, which gives its content."""
    name = source.rstrip("/").rpartition("/")[2]
    return "" if name in (".", "..") else name


def wants_folder(destination: str) -> bool:
    return destination.endswith(("/", "/."))


class Placer:
    """Places one source, which is named ".", and what it holds. A folder must come before its content.

    The sender can write nowhere but under the target, or where a link of the user's own leads.
    """

    def __init__(self, destination: Path, name: str) -> None:
        """`name` is the source's `landing_name`."""
        into = destination.is_dir()
        self._target = destination.resolve() / name if into else destination
        self._bounds = destination.resolve() if into else destination.parent.resolve()
        self._folders: set[PurePosixPath] = set()
        self._refused: set[PurePosixPath] = set()
        self._read_only: list[tuple[Path, int]] = []
        self.problems: list[str] = []

    def folder(self, inner: str, mode: int) -> None:
        def make(path: Path) -> None:
            if not os.path.lexists(path):
                path.mkdir(mode & _PERMISSIONS | stat.S_IRWXU)
                if lacking := stat.S_IRWXU & ~mode:
                    self._read_only.append((path, lacking))
            elif path.is_symlink() or not path.is_dir():
                raise FarmError(f"{path} is not a folder, so a folder cannot replace it")
            self._folders.add(PurePosixPath(inner))

        self._place(inner, make)

    def file(self, inner: str, mode: int, content: IO[bytes]) -> None:
        def write(path: Path) -> None:
            self._check_link(path)
            with _replacing(path, mode & _PERMISSIONS) as file:
                shutil.copyfileobj(content, file)

        self._place(inner, write)

    def link(self, inner: str, target: str) -> None:
        def make(path: Path) -> None:
            if not path.is_symlink():
                _refuse_folder(path)
            with _draft_of(path) as draft:
                draft.symlink_to(target)
                os.utime(draft, (FOREIGN_LINK_TIME,) * 2, follow_symlinks=False)

        self._place(inner, make)

    def finish(self) -> None:
        """Give new folders their modes, which may forbid writing to them."""
        for path, lacking in reversed(self._read_only):
            path.chmod(stat.S_IMODE(path.stat().st_mode) & ~lacking)

    def _place(self, inner: str, make: Callable[[Path], None]) -> None:
        """Like `cp`, go on after a path that fails."""
        relative = PurePosixPath(inner)
        if self._refused.intersection(relative.parents):
            return
        if ".." in relative.parts or (relative.parts and relative.parent not in self._folders):
            raise FarmError(f"{inner} was sent, which lies outside what is being copied")
        try:
            make(self._target / relative)
        except (FarmError, OSError) as error:
            self._refused.add(relative)
            reason = error.strerror if isinstance(error, OSError) else None
            self.problems.append(f"{self._target / relative}: {reason}" if reason else str(error))

    def _check_link(self, path: Path) -> None:
        if not path.is_symlink():
            return
        if not path.exists():
            raise FarmError(f"{path} is a link to nothing, which is not written through")
        if path.lstat().st_mtime == FOREIGN_LINK_TIME and not path.resolve().is_relative_to(self._bounds):
            raise FarmError(f"{path} is a link that an earlier copy made, to {path.resolve()}; remove it")


@contextlib.contextmanager
def _replacing(path: Path, mode: int) -> Iterator[IO[bytes]]:
    """Give a draft that takes the file's place once it is whole. An existing file keeps its access rights."""
    _refuse_folder(path)
    exists = path.exists()
    if exists and not path.is_file():  # A pipe, or a device such as /dev/stdout.
        with path.open("wb") as file:
            yield file
        return
    if exists and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    real, mode = path.resolve(), 0o600 if exists else mode
    with _draft_of(real) as draft:
        with _written(draft, mode) as file:
            yield file
            file.flush()
            if exists:
                os.fsync(file.fileno())
        if exists:
            _copy_rights(real, draft)


@contextlib.contextmanager
def _written(path: Path, mode: int) -> Iterator[IO[bytes]]:
    """Give a new file. Where the system can, it gets its name last, so that a kill leaves nothing behind."""
    try:
        descriptor, is_named = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, mode), False
    except (AttributeError, OSError):
        descriptor, is_named = os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, mode), True
    with os.fdopen(descriptor, "wb") as file:
        yield file
        if not is_named:
            # Python follows the link in /proc only if it is given a descriptor, which this path ignores.
            os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)


@contextlib.contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    with draft_in(path.parent) as draft:
        yield draft
        draft.replace(path)


def _copy_rights(earlier: Path, draft: Path) -> None:
    found = earlier.stat()
    try:
        os.chown(draft, found.st_uid, found.st_gid)
    except PermissionError:
        raise FarmError(f"{earlier} would lose its owner or its group; remove it first") from None
    shutil.copystat(earlier, draft)  # With its access control list.
    os.utime(draft)


def _refuse_folder(path: Path) -> None:
    if path.is_dir():
        raise FarmError(f"{path} is a folder, which a file cannot replace")
