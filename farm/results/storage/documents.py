"""Plans and results as stored JSON. A missing field takes its default and an unknown one is ignored."""

from __future__ import annotations

import functools
import json
from enum import StrEnum
from typing import TYPE_CHECKING, Any, TypeVar, cast

from farm.core.runs.job import Plan
from farm.core.runs.limits import Limits
from farm.core.runs.result import Result, Unpaired
from farm.results.storage.profiles import StoredProfile

if TYPE_CHECKING:
    from pydantic import TypeAdapter

T = TypeVar("T")
Word = TypeVar("Word", bound=StrEnum)
Stored = TypeVar("Stored", Plan, Result, StoredProfile, Unpaired, Limits)


class Unreadable(Exception):
    """A stored document does not describe a plan or a result."""


def encode(value: Plan | Result | StoredProfile) -> str:
    # Most of a result's telemetry is absent. A plan keeps its defaults: they tell the kinds of workload
    # apart, and a resumed run must do the same work even if a default has changed since.
    sparse = isinstance(value, Result)
    kind: type = type(value)
    fields = _adapter(kind).dump_python(value, exclude_defaults=sparse, warnings=False)
    # Not pydantic's own JSON, which would turn a wrong result's NaN into null.
    return storable(json.dumps(fields, default=str, ensure_ascii=False, separators=(",", ":")))


def decode(kind: type[Stored], text: str) -> Stored:
    try:
        return cast(Stored, _adapter(cast(type, kind)).validate_json(text))
    except ValueError as error:
        raise Unreadable(f"a stored {kind.__name__.lower()} cannot be read") from error


def mapping(text: str, values: type[T] | tuple[type[T], ...]) -> dict[str, T]:
    """A column that holds one flat JSON object. Not through pydantic, which is slow to import."""
    try:
        found = json.loads(text)
    except (ValueError, TypeError) as error:
        raise Unreadable(f"a stored column is not JSON ({error})") from error
    if not isinstance(found, dict) or not all(isinstance(value, values) for value in found.values()):
        raise Unreadable("a stored column holds the wrong kind of JSON")
    return found


def word(kind: type[Word], text: str) -> Word:
    try:
        return kind(text)
    except ValueError as error:
        raise Unreadable(f"a stored column is damaged ({error})") from error


def storable(text: str) -> str:
    """Bytes of a command line or of stderr that are not UTF-8 arrive as surrogates, which SQLite refuses."""
    return text.encode(errors="replace").decode()


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    from pydantic import TypeAdapter

    return TypeAdapter(kind)
