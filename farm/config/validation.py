"""Checks part of a document against a model, and words pydantic's findings for people."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from farm.config import limits
from farm.config.document import Items, LocatedMapping, line_of
from farm.config.problems import Problems
from farm.core.errors import suggestion

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

_EXPECTED = {
    "bool": "true or false",
    "dict": "a mapping of keys to values",
    "int": "a whole number",
    "list": "a list",
    "model": "a mapping of keys to values",
    "string": "text",
    "tuple": "a list",
}


class Model(BaseModel):
    # Building every model at import would slow down commands that read only one kind of file.
    model_config = ConfigDict(extra="forbid", defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _trim(cls, value: Any) -> Any:
        """Stray spaces mean nothing, and neither does a known key without a value."""
        if not isinstance(value, dict):
            return value
        trimmed = {
            key: (item.strip() or None) if isinstance(item, str) else item for key, item in value.items()
        }
        return {key: item for key, item in trimmed.items() if item is not None or key not in cls.model_fields}


M = TypeVar("M", bound=Model)


@dataclass(frozen=True)
class Entry:
    """One named device or workload, not yet checked."""

    name: str
    value: Any
    line: int


def one_of(what: str, choices: Sequence[str], aliases: dict[str, str] | None = None) -> BeforeValidator:
    """Accepts a choice or its alias in any case."""

    def choose(value: Any) -> str:
        if not isinstance(value, str):
            raise ValueError(f"expected one of {', '.join(choices)}, not {describe(value)}")
        word = unicodedata.normalize("NFKC", value).strip().lower()
        word = (aliases or {}).get(word, word)
        if word not in choices:
            # "gpu" is one letter from "cpu", and means anything but that.
            hint = suggestion("" if word == "gpu" else word, choices)
            raise ValueError(f'unknown {what} "{value}"; {hint}')
        return word

    return BeforeValidator(choose)


def without_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("holds a NUL character; remove it")
    return text


Text = Annotated[str, AfterValidator(without_nul)]


def check_name(name: str) -> str:
    """A name in its composed form: macOS and Linux spell accented letters differently."""
    if not name:
        raise ValueError("the name is empty")
    if len(name) > limits.NAME_LENGTH:
        raise ValueError(f"the name is longer than the limit of {limits.NAME_LENGTH} characters")
    if not name.isprintable():
        raise ValueError("the name holds an invisible character; retype it")
    return unicodedata.normalize("NFC", name)


def resolve(path: str | Path, folder: Path) -> Path:
    # Path.expanduser raises for an unknown user, and Path.resolve would replace a link's name.
    return (folder / os.path.expanduser(path)).absolute()  # noqa: PTH111


def describe(value: Any) -> str:
    if isinstance(value, dict):
        return "a mapping"
    if isinstance(value, list):
        return "a list"
    if value is None:
        return "nothing"
    text = str(value)
    return f'"{text[:60]}…"' if len(text) > 60 else f'"{text}"'


def sections(root: Any, known: Sequence[str], problems: Problems) -> LocatedMapping:
    """The top level of a file, whose first known key is the one that it must have."""
    if root is None:
        return LocatedMapping()
    if not isinstance(root, LocatedMapping):
        raise problems.fatal(1, f'expected a "{known[0]}:" section, not {describe(root)}')
    for key, line in root.lines.items():
        # These hold anchors, or tell an editor which schema to use.
        if key in known or key == "$schema" or key.startswith(("x-", ".", "_")):
            continue
        hint = suggestion(key, known)
        if not hint.endswith("?") and key in root.templates:
            continue
        if not hint.endswith("?") and isinstance(root[key], LocatedMapping):
            hint = f'indent it under "{known[0]}:", or call it "x-{key}" to have it ignored'
        problems.add(line, f'unknown section "{key}"; {hint}')
    return root


def entries(root: LocatedMapping, section: str, problems: Problems) -> Iterator[Entry]:
    """The entries of a mapping by name, or of a list in which each has a `name`, or is one."""
    value = root.get(section)
    if isinstance(value, LocatedMapping):
        for name, item in value.items():
            yield Entry(name, item, value.lines[name])
    elif isinstance(value, Items):
        for item, line in zip(value, value.lines, strict=True):
            if isinstance(item, str):
                yield Entry(item.strip(), None, line)
            elif isinstance(item, LocatedMapping) and isinstance(item.get("name"), str):
                rest = item.replacing({key: each for key, each in item.items() if key != "name"})
                yield Entry(item["name"].strip(), rest, line)
            elif isinstance(item, LocatedMapping) and len(item) == 1 and _is_entry(item):
                yield from (Entry(name, keys, line) for name, keys in item.items())
            elif item is not None:
                problems.add(line, f'each item of "{section}" needs a name, as in "- name: first"')
    elif value is not None:
        problems.add(root.lines[section], f'"{section}" must be a mapping or a list, not {describe(value)}')


def _is_entry(item: LocatedMapping) -> bool:
    """Whether a list's item is `- NAME: {…}`, and not a nameless `- ssh: {…}`."""
    return all(
        isinstance(keys, LocatedMapping) and name not in ("ssh", "rpc", "tracker")
        for name, keys in item.items()
    )


def validate(
    model: type[M], value: Any, line: int, subject: str, problems: Problems, context: Any = None
) -> M | None:
    """None, with the problems added, if `value` does not fit."""
    try:
        return model.model_validate({} if value is None else value, context=context)
    except ValidationError as error:
        for detail in error.errors():
            problems.add(line_of(value, detail["loc"], line), f"{subject}: {sentence(model, detail)}")
        return None


def sentence(model: type[BaseModel], detail: ErrorDetails) -> str:
    keys = [step for step in detail["loc"] if isinstance(step, str) and step != "[key]"]
    kind, given, context = detail["type"], detail["input"], detail.get("ctx", {})
    if kind == "extra_forbidden":
        key = keys.pop()
        hint = suggestion(key, _keys_at(model, keys), most=30)
        if given is None and (":" in key or " " in key):
            hint = 'write "key: value", with a colon and a space'
        message = f'unknown key "{key}"; {hint}'
    elif kind == "missing":
        message = f'"{keys.pop()}" is missing'
    elif kind == "value_error":
        message = str(context["error"])
    elif kind == "greater_than_equal":
        message = f"must be at least {context['ge']}, not {given}"
    elif kind == "less_than_equal":
        message = f"must be at most {context['le']}, not {given}"
    elif expected := _EXPECTED.get(kind.split("_")[0]):
        message = f"expected {expected}, not {describe(given)}"
        if kind == "model_type" and isinstance(given, str):
            message += '; write "key: value", with a colon and a space'
    else:
        message = detail["msg"]
    return f"{'.'.join(keys)}: {message}" if keys else message


def _keys_at(model: type[BaseModel], path: Sequence[str]) -> list[str]:
    for key in path:
        model = next(_models_in(model.model_fields[key].annotation))
    return list(model.model_fields)


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    for argument in get_args(annotation):
        yield from _models_in(argument)
    if not get_args(annotation) and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
