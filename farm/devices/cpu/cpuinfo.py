"""/proc/cpuinfo, and what each architecture's reader makes of it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

Core = Mapping[str, str]
"""One processor's fields, by lower-case name."""


@dataclass(frozen=True)
class CpuModel:
    """What to tell LLVM about a set of cores."""

    name: str
    mcpu: str
    mattr: tuple[str, ...] = ()
    known: bool = True
    options: Mapping[str, str] = field(default_factory=dict)
    """Further target options, such as the ABI."""


def parse_cpuinfo(text: str) -> dict[int, Core]:
    """The online cores by number."""
    cores: dict[int, dict[str, str]] = {}
    fields: dict[str, str] = {}
    # Older RISC-V kernels number only harts.
    numbering = "processor" if re.search(r"^processor\s*:", text, re.MULTILINE) else "hart"
    for line in text.splitlines():
        key, colon, value = (part.strip() for part in line.partition(":"))
        if key == numbering and re.fullmatch("[0-9]{1,6}", value):
            fields = cores.setdefault(int(value), {})
        elif colon:
            fields.setdefault(key.lower(), value)
    # Older Arm kernels describe all the cores once, after the last, and do not number a lone one.
    if not cores and "cpu architecture" in fields:
        return {0: fields}
    return {number: fields | core for number, core in sorted(cores.items())}


def number(core: Core, key: str) -> int | None:
    text = core.get(key, "").lower()
    try:
        return int(text, 16 if text.startswith("0x") else 10)
    except ValueError:
        return None


def shared_words(cores: Sequence[Core], key: str) -> frozenset[str]:
    """The features that all of `cores` have, since a thread may run on any of them."""
    return frozenset.intersection(*(frozenset(core.get(key, "").split()) for core in cores))


def attributes(reported: frozenset[str], needs: Mapping[str, str]) -> tuple[str, ...]:
    """`+feature` where the kernel reports all the flags that it needs, and `-feature` where not.

    LLVM applies them in order and a `+` brings all that it implies, so the `-` come last and win.
    """
    present = [name for name, flags in needs.items() if reported.issuperset(flags.split())]
    return (*(f"+{name}" for name in present), *(f"-{name}" for name in needs if name not in present))
