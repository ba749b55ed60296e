"""`pi-[01:16]`: one entry for many devices. Ranges in its values count in step with its name's."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from farm.config import limits
from farm.config.document import Items, LocatedMapping
from farm.config.validation import Entry

_RANGE = re.compile(r"\[([0-9]{1,18}):([0-9]{1,18})\]")


def expand(entry: Entry) -> Iterator[Entry]:
    """The entries that `entry` stands for: itself, if its name has no range."""
    if "[" not in entry.name:
        yield entry
        return
    found = list(_RANGE.finditer(entry.name))
    if len(found) != 1:
        raise ValueError('a name can hold one range, written as in "pi-[01:16]"')
    length = _length(found[0])
    if length > limits.DEVICES:
        raise ValueError(f"the range passes the limit of {limits.DEVICES:,} devices")
    if length * _size(entry.value) > limits.VALUES:
        raise ValueError(f"written out, the range passes the limit of {limits.VALUES:,} values")
    for step in range(length):
        yield Entry(_fill(entry.name, step, length), _fill(entry.value, step, length), entry.line)


def _length(span: re.Match[str]) -> int:
    if int(span[2]) < int(span[1]):
        raise ValueError(f"the range {span[0]} runs backwards; write [{span[2]}:{span[1]}]")
    return int(span[2]) - int(span[1]) + 1


def _size(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + sum(map(_size, value)) if isinstance(value, list) else 1


def _fill(value: Any, step: int, length: int) -> Any:
    def number(span: re.Match[str]) -> str:
        if _length(span) != length:
            raise ValueError(f"the range {span[0]} has {_length(span)} numbers, but the name's has {length}")
        return str(int(span[1]) + step).zfill(len(span[1]))

    if isinstance(value, str):
        return _RANGE.sub(number, value)
    if isinstance(value, LocatedMapping):
        return value.replacing({key: _fill(item, step, length) for key, item in value.items()})
    if isinstance(value, Items):
        # Without quotes, YAML reads `index: [0:3]` as a list of one word.
        if len(value) == 1 and _RANGE.fullmatch(f"[{value[0]}]"):
            return _RANGE.sub(number, f"[{value[0]}]")
        return [_fill(item, step, length) for item in value]
    return value
