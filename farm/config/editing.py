"""Adds and removes an inventory's devices by editing its text, so that all else stays as it was written."""

from __future__ import annotations

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from farm.config import document
from farm.config.inventory import parse_inventory
from farm.config.text import Encoding, read_text
from farm.config.validation import resolve
from farm.core.errors import InputError, suggestion
from farm.core.lab.device import Device
from farm.core.system import locks
from farm.core.system.drafts import write_whole

_UNWRAPPED = 1 << 20


def append_device(path: str | Path, name: str, entry: Mapping[str, Any]) -> None:
    """Add a device to a file, which need not exist. It is left untouched unless the outcome is valid."""
    path = resolve(path, Path())
    _edit(path, lambda text: _with_device(text, path, name, entry))


def remove_devices(path: str | Path, names: Sequence[str]) -> None:
    """The file is left untouched unless exactly these go, and the others stay as they are."""
    path = resolve(path, Path())
    _edit(
        path, lambda text: functools.reduce(lambda rest, name: _without_device(rest, path, name), names, text)
    )


def _edit(path: Path, change: Callable[[str], str]) -> None:
    try:
        file = path.resolve()
        file.parent.mkdir(parents=True, exist_ok=True)
        # The file itself is replaced, so its folder holds the lock against other `farm add` commands.
        with locks.locked(file.parent.resolve()):
            text, encoding = _present(path)
            write_whole(file, encoding.encode(change(text)))
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from None


def preview_device(path: str | Path, name: str, entry: Mapping[str, Any]) -> Device:
    """Return the device that `append_device` would add, with the file's defaults under it."""
    path = resolve(path, Path())
    return parse_inventory(_with_device(_present(path)[0], path, name, entry), path).devices[-1]


def _present(path: Path) -> tuple[str, Encoding]:
    text, encoding = read_text(path) if path.exists() else ("", Encoding())
    if not text.strip() and path.suffix.lower() == ".json":
        text = '{"devices": {}}\n'
    return text, encoding


def _with_device(text: str, path: Path, name: str, entry: Mapping[str, Any]) -> str:
    before = parse_inventory(text, path).devices
    for device in before:
        if device.name == name:
            raise InputError(f'{device.origin}: there is a device "{name}" already; choose another name')
    plain = json.loads(json.dumps(dict(entry), default=_plain))
    edited = _insert(document.as_yaml(text), name, plain)
    after = parse_inventory(edited, path).devices
    if after[: len(before)] != before or len(after) == len(before):
        raise InputError(f'{path}: found no place for "{name}"; add it by hand: {json.dumps(plain)}')
    return edited


def _without_device(text: str, path: Path, name: str) -> str:
    before = parse_inventory(text, path).devices
    if name not in (names := [device.name for device in before]):
        raise InputError(f'{path} has no device "{name}"; {suggestion(name, names)}')
    others = tuple(device for device in before if device.name != name)
    for start, end in _entries(document.as_yaml(text)):
        edited = text[:start] + text[end:]
        with contextlib.suppress(InputError):
            if name in text[start:end] and parse_inventory(edited, path).devices == others:
                return edited
    raise InputError(f'{path}: "{name}" is one of a range, or others depend on its entry; remove it by hand')


def _entries(text: str) -> Iterator[tuple[int, int]]:
    """Yield where each device's entry lies, with its own lines or its comma."""
    root = _root(text)
    assert root is not None
    pairs = zip(root.children[::2], root.children[1::2], strict=False)
    devices = root if root.is_list else next(v for k, v in pairs if k.event.value.strip() == "devices")
    step = 1 if devices.is_list else 2
    firsts, lasts = devices.children[::step], devices.children[step - 1 :: step]
    spans = [(first.event.start_mark.index, last.end) for first, last in zip(firsts, lasts, strict=True)]
    for place, (start, end) in enumerate(spans):
        if not devices.in_brackets:
            yield text.rfind("\n", 0, start) + 1, _next_line(text, end)
        elif place + 1 < len(spans):
            yield start, spans[place + 1][0]
        else:
            yield spans[place - 1][1] if place else start, end


def _plain(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else str(value)


@dataclass
class _Node:
    """Where a value lies in the text."""

    event: Any
    end: int
    """Just after its last character, before any comment that follows."""
    children: list[_Node]

    @property
    def is_list(self) -> bool:
        return isinstance(self.event, yaml.SequenceStartEvent)

    @property
    def in_brackets(self) -> bool:
        return bool(getattr(self.event, "flow_style", False))


def _node(event: Any, events: Iterator[Any]) -> _Node:
    node = _Node(event, event.end_mark.index, [])
    if isinstance(event, yaml.CollectionStartEvent):
        while not isinstance((inner := _node(next(events), events)).event, yaml.CollectionEndEvent):
            node.children.append(inner)
        node.end = inner.end if node.in_brackets else node.children[-1].end
    return node


def _root(text: str) -> _Node | None:
    events = document.events(text)
    return next((_node(e, events) for e in events if isinstance(e, yaml.CollectionStartEvent)), None)


def _insert(text: str, name: str, entry: dict[str, Any]) -> str:
    root = _root(text)
    if root is None:
        # Only comments and document markers: the section goes before any "..." that ends the document.
        closed = re.search(r"^\.\.\.", text, re.MULTILINE)
        return _add_lines(text, closed.start() if closed else len(text), {"devices": {name: entry}}, 0)
    if root.is_list:
        return _add_to(text, root, [{"name": name, **entry}])
    pairs = zip(root.children[::2], root.children[1::2], strict=True)
    found = next(((k, v) for k, v in pairs if getattr(k.event, "value", "").strip() == "devices"), None)
    if found is None:
        return _add_to(text, root, {"devices": {name: entry}})

    key, devices = found
    addition = [{"name": name, **entry}] if devices.is_list else {name: entry}
    if devices.children or (devices.in_brackets and root.in_brackets):
        return _add_to(text, devices, addition)
    start = devices.event.start_mark.index
    if root.in_brackets:
        return f"{text[:start]}{json.dumps(addition, ensure_ascii=False)}{text[devices.end :]}"
    # An empty section, perhaps spelled `{}` or `null`, makes way for a block.
    head = text[:start].rstrip(" ")
    text = head + text[devices.end :]
    return _add_lines(text, _next_line(text, len(head)), addition, key.event.start_mark.column + 2)


def _add_to(text: str, node: _Node, addition: Any) -> str:
    if not node.in_brackets:
        first = node.children[0].event.start_mark
        if node.is_list:
            dashes = re.findall(r"^( *)-(?:\s|$)", text[: first.index + 1], re.MULTILINE)
            column = len(dashes[-1])
        else:
            column = first.column
        return _add_lines(text, _next_line(text, node.end), addition, column)

    # JSON is also YAML, so it suits both kinds of file.
    item = json.dumps(addition, ensure_ascii=False)[1:-1]
    if not node.children:
        return text[: node.end - 1] + item + text[node.end - 1 :]
    first, end = node.children[0].event.start_mark, node.children[-1].end
    gap = " "
    if first.line > node.event.start_mark.line:
        gap = _newline(text) + text[first.index - first.column : first.index]
    return f"{text[:end]},{gap}{item}{text[end:]}"


def _newline(text: str) -> str:
    found = re.search(r"\r\n|\n|\r", text)
    return found[0] if found else "\n"


def _next_line(text: str, index: int) -> int:
    if text[index - 1] in "\r\n":
        return index
    found = re.compile(r"\r\n|\n|\r").search(text, index)
    return found.end() if found else len(text)


def _add_lines(text: str, index: int, addition: Any, column: int) -> str:
    newline = _newline(text)
    head = text[:index]
    if head and head[-1] not in "\r\n":
        head += newline
    dumped = yaml.safe_dump(addition, sort_keys=False, allow_unicode=True, width=_UNWRAPPED)
    return head + "".join(" " * column + line + newline for line in dumped.split("\n")[:-1]) + text[index:]
