"""Gathers all that is wrong with one file, so that it can be mended in one go."""

from __future__ import annotations

from pathlib import Path

from farm.config import limits
from farm.core.errors import InputError


class Problems:
    def __init__(self, path: Path, numbered: bool = True) -> None:
        self.path = path
        self._numbered = numbered
        self._found: list[tuple[int, str]] = []

    def __len__(self) -> int:
        return len(self._found)

    def origin(self, line: int) -> str:
        return f"{self.path}:{line}" if self._numbered else str(self.path)

    def add(self, line: int, message: str) -> None:
        self._found.append((line, message))
        if len(self._found) > limits.PROBLEMS_SHOWN:
            raise self._error()

    def fatal(self, line: int, message: str) -> InputError:
        """The error to raise for a problem that cannot be read past."""
        self._found.append((line, message))
        return self._error()

    def check(self) -> None:
        if self._found:
            raise self._error()

    def _error(self) -> InputError:
        shown = sorted(dict.fromkeys(self._found[: limits.PROBLEMS_SHOWN]), key=lambda found: found[0])
        lines = [f"{self.origin(line)}: {_printable(message)}" for line, message in shown]
        if len(self._found) > limits.PROBLEMS_SHOWN:
            lines.append(f"{self.path}: stopped after {limits.PROBLEMS_SHOWN} problems")
        return InputError("\n".join(lines))


def _printable(message: str) -> str:
    """Messages quote the file, whose invisible characters are often the very problem."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in message)
