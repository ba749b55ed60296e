"""What a command line copies and writes on this machine. The files of workloads are asked for later."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from farm.core.system.placing import landing_name, wants_folder

_OUTPUT_OPTIONS = ("-o", "--output", "--capture", "--trace")
CONTROLLERS_OPTIONS = ("-i", "--inventory", "--identity-file", "--known-hosts")
_READING_COMMANDS = ("choose", "run", "resume", "profile", "explain", "tune", "export", "serve")
_OPTION_ALONE = re.compile(r"-\w|--[\w-]+")


@dataclass
class Named:
    arguments: list[list[str]] = field(default_factory=list)
    """Each is whole, or is a prefix, "files" or "outputs", and a path under that root."""
    inputs: list[Path] = field(default_factory=list)
    """The files and folders that are taken along whole."""
    outputs: list[Path] = field(default_factory=list)
    shared: list[Path] | None = None
    """The files and folders that workloads may read. None for a command that reads no workload."""


def named_in(arguments: Sequence[str]) -> Named:
    found, command = Named(), arguments[0] if arguments else ""
    if command in _READING_COMMANDS:
        found.shared = [*_project(), *listed_in("FARM_ON_FILES"), *listed_in("PYTHONPATH")]
    copied = _operands(arguments) if command == "copy" else []
    for place, argument in enumerate(arguments):
        option, prefix, value = arguments[place - 1] if place else "", "", argument
        if argument.startswith("--") and "=" in argument:
            option, _, value = argument.partition("=")
            prefix = f"{option}="
        elif argument.startswith("-o") and argument != "-o":
            option, prefix, value = "-o", "-o", argument[2:]
        if place in copied:
            option, prefix, value = "", "", argument
        is_copied, path = place in copied and ":" not in value.partition("/")[0], _absolute(value)
        if (option in _OUTPUT_OPTIONS and command != "exec") or (is_copied and place != copied[0]):
            found.outputs.append(output := _output(path))
            found.arguments.append([prefix, "outputs", f"{output}{'/' if wants_folder(value) else ''}"])
        elif is_copied or (option == "--from" and command == "probe"):
            found.inputs.append(path)
            found.arguments.append([prefix, "files", f"{path}{'' if landing_name(value) else '/.'}"])
        else:
            found.arguments.append([argument])
            if found.shared is not None and option not in CONTROLLERS_OPTIONS:
                found.shared += _around(value.partition("=")[2] if option == "--set" else value)
                found.shared += [path] if option == "--samples" else []
    return found


def listed_in(variable: str) -> list[Path]:
    return [_absolute(each) for each in os.environ.get(variable, "").split(os.pathsep) if each]


def _project() -> list[Path]:
    """Return the working folder, and the repository that it lies in unless that is the home folder."""
    folder = Path.cwd()
    tops = [each for each in folder.parents if (each / ".git").exists() and each != Path.home()]
    return [folder, *tops[:1]]


def _around(word: str) -> Iterator[Path]:
    """Yield the file that a word names, and its folder. A word can go on after a colon, with a name."""
    for path in map(_absolute, (word, word.rpartition(":")[0])):
        if os.path.isfile(path):  # noqa: PTH113 (never raises)
            yield from (path, path.parent)


def _operands(arguments: Sequence[str]) -> list[int]:
    """Return the places of the two paths of `copy`, each of whose options takes a value."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    before = [
        each
        for each in range(1, end)
        if not arguments[each].startswith("-") and not _OPTION_ALONE.fullmatch(arguments[each - 1])
    ]
    return [*before, *range(end + 1, len(arguments))]


def _output(path: Path) -> Path:
    return path.resolve() if path.name == ".." else path.parent.resolve() / path.name


def _absolute(name: str) -> Path:
    return Path.cwd() / os.path.expanduser(name)  # noqa: PTH111 (pathlib's raises for an unknown user)
