"""Which devices `-d` means."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from farm.config import ranges
from farm.config.validation import Entry
from farm.core.errors import InputError, suggestion
from farm.core.lab.device import Device, Inventory

_SHOWN = 12


def select(inventory: Inventory, selectors: Sequence[str]) -> tuple[Device, ...]:
    """The enabled devices that match any selector, in the file's order; all of them without one."""
    where = inventory.path or "the inventory"
    if not inventory.devices:
        raise InputError(f'{where} has no devices; add one with "farm add NAME user@host"')
    if isinstance(selectors, str):
        selectors = [selectors]
    if not selectors:
        enabled = tuple(device for device in inventory.devices if device.enabled)
        if not enabled:
            raise InputError(f'every device in {where} is disabled; set "enabled: true" on one')
        return enabled

    # An empty selector is most likely an unset shell variable, which must not select the whole farm.
    terms = [term.strip() for text in selectors for term in text.split(",") if term.strip()] or [""]
    chosen: set[str] = set()
    problems = []
    for term in terms:
        matching = _matching(inventory.devices, unicodedata.normalize("NFC", term))
        chosen.update(device.name for device in matching if device.enabled)
        if not matching:
            problems.append(f'no device matches "{term}"; {_what_exists(inventory.devices, term)}')
        elif not any(device.enabled for device in matching):
            first = matching[0]
            problems.append(
                f'{first.origin or where}: device "{first.name}" is disabled; set "enabled: true"'
            )
    if problems:
        raise InputError("\n".join(problems))
    return tuple(device for device in inventory.devices if device.name in chosen)


def _matching(devices: Sequence[Device], term: str) -> list[Device]:
    if exact := [device for device in devices if term in device.keys]:
        return exact
    if "=" in term:
        key, pattern = (part.strip() for part in term.split("=", 1))
        if key == "backend":
            pattern = pattern.lower()
        return [d for d in devices if any(v == pattern or fnmatchcase(v, pattern) for v in _values(d, key))]
    if ":" in term:
        try:
            names = {entry.name for entry in ranges.expand(Entry(term, None, 0))}
        except ValueError as error:
            raise InputError(f'"{term}": {error}') from None
        return [device for device in devices if device.name in names]
    return [device for device in devices if any(fnmatchcase(key, term) for key in device.keys)]


def _attributes(device: Device) -> dict[str, str | None]:
    return {"name": device.name, "pool": device.pool, "backend": device.backend, "site": device.site}


def _values(device: Device, key: str) -> list[str]:
    return [value for value in (device.labels.get(key), _attributes(device).get(key)) if value is not None]


def _what_exists(devices: Sequence[Device], term: str) -> str:
    if "=" in term:
        key = term.split("=", 1)[0].strip()
        if values := [value for device in devices for value in _values(device, key)]:
            return f"{key} is one of {_listed(values)}"
        keys = [label for device in devices for label in device.labels]
        return f'no device has "{key}"; select by {_listed([*_attributes(devices[0]), *keys])}'
    names = [device.name for device in devices]
    pools = [device.pool for device in devices if device.pool]
    listing = f"devices: {_listed(names)}" + (f"; pools: {_listed(pools)}" if pools else "")
    hint = suggestion(term, names + pools)
    return f"{hint} ({listing})" if hint.endswith("?") else listing


def _listed(words: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(words))
    more = f" and {len(distinct) - _SHOWN} more" if len(distinct) > _SHOWN else ""
    return ", ".join(distinct[:_SHOWN]) + more
