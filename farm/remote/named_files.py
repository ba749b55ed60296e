"""Which files of this machine a command line names, and which those name in turn."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from farm.core.workload import OnnxModel
from farm.workloads import identity

_OUTPUT_OPTIONS = ("-o", "--output", "--capture")
CONTROLLERS_OPTIONS = ("-i", "--inventory", "--identity-file", "--known-hosts")
_READING_COMMANDS = ("run", "profile", "explain", "tune", "export", "serve", "probe", "copy")
_SUITES = (".yaml", ".yml", ".json")
_CARRIED = (*_SUITES, ".onnx", ".pt2", ".tflite", ".npz", ".py", ".so")
_OPTION_ALONE = re.compile(r"-\w|--[\w-]+")
_WORDS = re.compile(r""""([^"\n]+)"|'([^'\n]+)'|([^\s"',\[\]{}]+)""")


@dataclass
class Named:
    """The controller lays the files out as they are here, under a root of its own."""

    arguments: list[list[str]] = field(default_factory=list)
    """Each in pieces, between which that root belongs."""
    inputs: dict[Path, None] = field(default_factory=dict)
    outputs: list[Path] = field(default_factory=list)
    folders: list[Path] = field(default_factory=list)
    links: list[Path] = field(default_factory=list)
    """Like `folders`, those within a folder that is taken along whole."""


def named_in(arguments: Sequence[str]) -> Named:
    found, command = Named(), arguments[0] if arguments else ""
    for place, argument in enumerate(arguments):
        option, prefix, value = arguments[place - 1] if place else "", "", argument
        if argument.startswith("--") and "=" in argument:
            option, _, value = argument.partition("=")
            prefix = f"{option}="
        elif argument.startswith("-o") and argument != "-o":
            option, prefix, value = "-o", "-o", argument[2:]
        if option == "--set":
            key, equals, value = value.partition("=")
            prefix += key + equals
        is_ours = (
            place and command != "exec" and option not in CONTROLLERS_OPTIONS and not value.startswith("-")
        )
        if is_ours and _take(found, command, option, value, is_last=_is_destination(arguments, place)):
            value = os.path.expanduser(value)  # noqa: PTH111 (pathlib's raises for an unknown user)
            found.arguments.append([prefix, value] if value.startswith("/") else [prefix + value])
        else:
            found.arguments.append([argument])
    return found


def _is_destination(arguments: Sequence[str], place: int) -> bool:
    """Of `copy`, each of whose options takes a value."""
    paths = [
        each
        for each in range(1, len(arguments))
        if not arguments[each].startswith("-") and not _OPTION_ALONE.fullmatch(arguments[each - 1])
    ]
    return paths[1:] == [place]


def _take(found: Named, command: str, option: str, value: str, is_last: bool) -> bool:
    """Whether the value is a path of this machine."""
    path = _absolute(value, Path.cwd())
    is_copied = command == "copy" and option not in ("-d", "--device", "--timeout", "--max-wait", "--address")
    if is_copied and ":" in value.partition("/")[0]:
        return False
    if option in _OUTPUT_OPTIONS or (is_copied and is_last):
        found.outputs.append(path)
    elif is_copied or option == "--from":
        for each in (path, *path.rglob("*")):
            if is_copied and each != path and each.is_symlink():
                found.links.append(each)
            elif each.is_dir():
                found.folders.append(each)
            elif each.is_file():
                found.inputs[each] = None
    elif command in _READING_COMMANDS and (file := _file_in(value, Path.cwd())):
        found.inputs |= dict.fromkeys(_with_its_own(file))
    else:
        return False
    return True


def _file_in(word: str, folder: Path) -> Path | None:
    """A word can go on after a colon, with a function or a workload's name."""
    files = (
        _absolute(name, folder) for name in (word, word.rpartition(":")[0]) if name.lower().endswith(_CARRIED)
    )
    return next(filter(os.path.isfile, files), None)


def _with_its_own(file: Path) -> Iterator[Path]:
    suffix = file.suffix.lower()
    if suffix == ".py":
        yield from identity.with_imports(file)
    elif suffix == ".onnx":
        yield from (_absolute(str(each), file.parent) for each in identity.data_files(OnnxModel(file)))
    else:
        yield file
    # Not parsed, which would take PyYAML. An absolute path in a suite means the controller's own file.
    for groups in _WORDS.findall(file.read_text("utf-8", errors="replace")) if suffix in _SUITES else ():
        word = "".join(groups)
        if (
            not word.startswith(("/", "~"))
            and (named := _file_in(word, file.parent))
            and named.suffix.lower() not in _SUITES
        ):
            yield from _with_its_own(named)


def _absolute(name: str, folder: Path) -> Path:
    return Path(os.path.normpath(folder / os.path.expanduser(name)))  # noqa: PTH111
