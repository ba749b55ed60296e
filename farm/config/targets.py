"""TVM targets as people write them. Whether TVM knows a tag or a CPU is the compiler's to say."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Mapping
from typing import Any

from farm.config.validation import describe
from farm.core.errors import InputError, suggestion
from farm.core.lab.device import Target

KINDS = ("llvm", "cuda", "opencl")
_LISTS = frozenset({"keys", "libs", "mattr", "cl-opt"})
_TEXTS = frozenset({"kind", "tag", "device", "model", "mcpu", "mtriple", "mabi", "mfloat-abi", "arch", "jit"})
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_TAG = re.compile(r"[\w.+-]+(/[\w.,+-]+)+")
_OPTION = re.compile(r"--?([A-Za-z][\w-]*)(?:=(.*))?", re.DOTALL)


def parse_target(text: str) -> Target | str:
    """An old-style string or JSON as a mapping. A tag, such as `nvidia/jetson-nano`, stays as it is."""
    try:
        return normalize_target(text)
    except ValueError as error:
        raise InputError(f"target: {error}") from None


def normalize_target(value: Any) -> dict[str, Any] | str:
    if isinstance(value, str):
        text = value.strip()
        if _TAG.fullmatch(text):
            return text
        value = _from_json(text) if text.startswith("{") else _from_options(text)
    if not isinstance(value, Mapping):
        raise ValueError(
            f'expected a tag, a mapping or a string such as "llvm -mcpu=x", not {describe(value)}'
        )
    target = {key: _option(key, item) for key, item in value.items() if item is not None}
    if "kind" in target:
        target["kind"] = _kind(target["kind"])
    elif "tag" not in target:
        raise ValueError(f'"kind" is missing; choose from {", ".join(KINDS)}')
    return target


def _kind(word: str) -> str:
    if word.lower() == "mali":
        raise ValueError(f'unknown kind "{word}"; write "opencl -device=mali"')
    if word.lower() not in KINDS:
        hint = suggestion(word, KINDS)
        tags = "" if hint.endswith("?") else ', or give a tag such as "raspberry-pi/4b-aarch64"'
        raise ValueError(f'unknown kind "{word}"; {hint}{tags}')
    return word.lower()


def _from_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not valid JSON: {error}") from None


def _from_options(text: str) -> dict[str, Any]:
    try:
        kind, *words = shlex.split(text)
    except ValueError:
        raise ValueError(f'{describe(text)} is no target; write one like "llvm -mcpu=cortex-a76"') from None
    options: dict[str, Any] = {"kind": _kind(kind)}
    while words:
        word = words.pop(0)
        option = _OPTION.fullmatch(word)
        if option is None:
            raise ValueError(f'"{word}" is not an option; write -name=value')
        key, value = option.groups()
        if value is None and words and not words[0].startswith("-"):
            value = words.pop(0)
        if key in options and not (key in _LISTS and value):
            raise ValueError(f"-{key} is given twice; remove one")
        if not value and (value is not None or key in _LISTS | _TEXTS):
            raise ValueError(f"-{key} needs a value; write -{key}=VALUE")
        options[key] = f"{options[key]},{value}" if key in options else value or True
    return options


def _option(key: str, value: Any) -> Any:
    """TVM wants each option in its own type, and a file's scalars are all text."""
    if key == "host":
        return normalize_target(value)
    if key in _LISTS:
        items = value if isinstance(value, list) else [value]
        if not all(isinstance(item, str) for item in items):
            raise ValueError(f'"{key}" must be a list of words')
        return [word.strip() for item in items for word in item.split(",") if word.strip()]
    if isinstance(value, list | dict):
        raise ValueError(f'"{key}" must be a single value, not {describe(value)}')
    if key in _TEXTS:
        return str(value).strip()
    if not isinstance(value, str):
        return value
    text = value.strip()
    return int(text) if re.fullmatch(r"-?[0-9]{1,18}", text) else _FLAGS.get(text.lower(), text)
