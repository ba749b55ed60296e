"""YAML or JSON as a tree that remembers its lines.

It is built from the parser's events, because PyYAML's loaders turn `01`, `1.10` and `no` into other
things, keep only the last of two equal keys, and overflow the stack on deep nesting. Here a scalar is
the text as typed, or None, and the models decide what it means.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import yaml

from farm.config import limits, syntax
from farm.config.problems import Problems

_NULLS = frozenset({"", "~", "null", "Null", "NULL"})
_ESCAPED_SURROGATES = re.compile(r"(?<!\\)\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}", re.IGNORECASE)
_LOADER = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader


class LocatedMapping(dict[str, Any]):
    """A mapping, with the line of each key."""

    __slots__ = ("lines", "templates")

    def __init__(self) -> None:
        self.lines: dict[str, int] = {}
        self.templates: Collection[str] = ()
        """At the top of a document, the keys that hold an anchor which is in use."""

    def put(self, key: str, value: Any, line: int) -> None:
        self[key] = value
        self.lines[key] = line

    def replacing(self, values: dict[str, Any]) -> LocatedMapping:
        """Other values on the same lines."""
        table = LocatedMapping()
        table.update(values)
        table.lines = self.lines
        return table


class Items(list[Any]):
    """A list, with the line of each item."""

    __slots__ = ("lines",)

    def __init__(self) -> None:
        self.lines: list[int] = []


def line_of(value: Any, path: Iterable[str | int], line: int) -> int:
    """The line of the deepest part of `path` that `value`, itself on `line`, has."""
    for step in path:
        if isinstance(value, LocatedMapping) and isinstance(step, str) and step in value:
            line, value = value.lines.get(step, line), value[step]
        elif isinstance(value, Items) and isinstance(step, int) and step < len(value):
            line, value = value.lines[step], value[step]
    return line


def as_yaml(text: str) -> str:
    """Writes out escaped surrogate pairs, the only JSON that is not YAML."""
    if not text.lstrip().startswith(("{", "[")):
        return text
    return _ESCAPED_SURROGATES.sub(lambda pair: json.loads(f'"{pair[0]}"'), text)


def events(text: str) -> Iterator[Any]:
    return iter(yaml.parse(text, _LOADER))


def parse(text: str, problems: Problems) -> Any:
    """The one document in `text`; None if it is empty."""
    if found := syntax.special_space(text):
        raise problems.fatal(*found)
    try:
        return _Builder(events(as_yaml(text)), problems).document()
    except yaml.YAMLError as error:
        raise problems.fatal(*syntax.explain(error, text)) from None


class _Builder:
    def __init__(self, stream: Iterator[Any], problems: Problems) -> None:
        self._events = stream
        self._problems = problems
        self._anchors: dict[str, tuple[Any, int, int]] = {}
        self._section = ""
        self._section_of: dict[str, str] = {}
        self._templates: set[str] = set()
        self._values = 0
        self._deepest = 0

    def document(self) -> Any:
        root = None
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                value = self._value(next(self._events), 0)
                if root is None:
                    root = value
                elif value is not None:
                    self._problems.add(_line(event), 'a second document starts here; remove this "---"')
        if isinstance(root, LocatedMapping):
            root.templates = self._templates
        return root

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, depth)
        values_before, deepest_before = self._values, self._deepest
        self._deepest = depth
        self._count(event, 1, depth)
        if event.tag and not event.tag.startswith("tag:yaml.org,2002:"):
            self._problems.add(
                _line(event), f'the tag "{event.tag}" means nothing here; quote it if it is text'
            )
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            value = None if event.implicit[0] and event.value in _NULLS else event.value
        elif isinstance(event, yaml.MappingStartEvent):
            value = self._table(depth + 1)
        else:
            value = self._items(depth + 1)
        if event.anchor:
            self._section_of[event.anchor] = self._section
            self._anchors[event.anchor] = (value, self._values - values_before, self._deepest - depth)
        self._deepest = max(self._deepest, deepest_before)
        return value

    def _alias(self, event: Any, depth: int) -> Any:
        if event.anchor not in self._anchors:
            message = f'"*{event.anchor}" needs a finished "&{event.anchor}" above it; quote it if it is text'
            raise self._problems.fatal(_line(event), message)
        self._templates.add(self._section_of[event.anchor])
        value, size, height = self._anchors[event.anchor]
        self._count(event, size, depth + height)
        self._deepest = max(self._deepest, depth + height)
        return value

    def _count(self, event: Any, values: int, depth: int) -> None:
        self._values += values
        if self._values > limits.VALUES:
            message = f"with its aliases written out, the file passes the limit of {limits.VALUES:,} values"
            raise self._problems.fatal(_line(event), message)
        if depth > limits.NESTING:
            raise self._problems.fatal(
                _line(event), f"nested deeper than the limit of {limits.NESTING} levels"
            )

    def _items(self, depth: int) -> Items:
        items = Items()
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            items.append(self._value(event, depth))
            items.lines.append(_line(event))
        return items

    def _table(self, depth: int) -> LocatedMapping:
        table = LocatedMapping()
        merged: list[tuple[Any, int]] = []
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            line = _line(event)
            key = self._value(event, depth)
            if isinstance(event, yaml.ScalarEvent):
                key = event.value.strip()
                self._section = key if depth == 1 else self._section
            value = self._value(next(self._events), depth)
            if not isinstance(key, str):
                self._problems.add(line, "a key must be text; put quotes around it")
            elif key == "<<":
                merged += [(other, line) for other in (value if isinstance(value, list) else [value])]
            elif key in table:
                self._problems.add(
                    line, f'duplicate key "{key}", first on line {table.lines[key]}; rename or remove one'
                )
            else:
                table.put(key, value, line)
        for other, line in merged:
            self._merge(table, other, line)
        return table

    def _merge(self, table: LocatedMapping, other: Any, line: int) -> None:
        if not isinstance(other, LocatedMapping):
            self._problems.add(line, '"<<" merges mappings, as in "<<: *board"')
            return
        for key, value in other.items():
            if key not in table:
                table.put(key, value, other.lines[key])


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1
