"""Which cores are the fast ones, and which of them a device runs on."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping

from farm.core.lab.device import Device
from farm.devices.cpu import arm
from farm.devices.cpu.cpuinfo import Core

SCRIPT = """
keyed proc/self/status Cpus_allowed_list
first sys/devices/system/cpu/isolated sys/devices/cpu_atom/cpus
first sys/devices/system/cpu/cpu[0-9]*/cpu_capacity sys/devices/system/cpu/cpu[0-9]*/cpufreq/cpuinfo_max_freq
"""

# Like cores differ by a few percent from binning (an RK3588's two fast clusters, a Core's favoured
# cores). Below this share of the fastest one's speed they are a kind of their own (Zen 5c).
_SAME_KIND = 0.8
_MAX_CORES = 1 << 16


def choose(cores: Mapping[int, Core], files: Mapping[str, str], device: Device) -> list[int]:
    """The cores to run on, fastest kind first. Raises ValueError if the device's wish cannot be met."""
    kinds = _kinds(cores, files)
    allowed = _allowed(files) & cores.keys() or set(cores)
    if device.cores is None:
        return next(usable for kind in kinds if (usable := [n for n in kind if n in allowed]))

    # isolcpus only keeps cores out of the default set: reserving them for timing is what it is for.
    allowed |= parse_list(files.get("sys/devices/system/cpu/isolated", ""))
    if isinstance(device.cores, str):
        if device.cores == "little" and len(kinds) == 1:
            raise ValueError(f"it has no little cores, as {format_list(cores)} are all alike; remove the key")
        kind = kinds[0] if device.cores == "big" else kinds[-1]
        wanted = set(kind) & allowed or set(kind)
    else:
        wanted = set(device.cores)
    if absent := wanted - cores.keys():
        raise ValueError(f"it has no core {format_list(absent)} online; choose from {format_list(cores)}")
    if barred := wanted - allowed:
        raise ValueError(
            f"this login may not use core {format_list(barred)}; choose from {format_list(allowed)}"
        )
    return [n for kind in kinds for n in kind if n in wanted]


def mixed(chosen: Iterable[int], cores: Mapping[int, Core], files: Mapping[str, str]) -> bool:
    wanted = set(chosen)
    return sum(not wanted.isdisjoint(kind) for kind in _kinds(cores, files)) > 1


def next_fastest(chosen: Iterable[int], cores: Mapping[int, Core], files: Mapping[str, str]) -> list[int]:
    """The fastest kind that has none of these cores, unless that is the little ones."""
    return next((kind for kind in _kinds(cores, files)[:-1] if set(kind).isdisjoint(chosen)), [])


def parse_list(text: str) -> set[int]:
    """The kernel's `0-3,6`."""
    spans = re.findall(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", text)
    return {n for first, last in spans for n in range(int(first), min(int(last or first) + 1, _MAX_CORES))}


def format_list(numbers: Iterable[int]) -> str:
    runs = itertools.groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0])
    spans = ([n for _, n in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)


def _allowed(files: Mapping[str, str]) -> set[int]:
    found = re.search(r"^Cpus_allowed_list:(.*)", files.get("proc/self/status", ""), re.MULTILINE)
    return parse_list(found[1]) if found else set()


def _kinds(cores: Mapping[int, Core], files: Mapping[str, str]) -> list[list[int]]:
    """Groups of like cores, fastest first."""
    atoms = parse_list(files.get("sys/devices/cpu_atom/cpus", ""))
    capacity = _per_core(cores, files, "cpu_capacity")
    speed = capacity or _per_core(cores, files, "cpufreq/cpuinfo_max_freq") or dict.fromkeys(cores, 1)

    designs: dict[object, list[int]] = {}
    for n in sorted(cores, key=lambda n: -speed[n]):
        designs.setdefault((arm.part(cores[n]), cores[n].get("uarch"), n in atoms), []).append(n)
    kinds: list[list[int]] = []
    for members in designs.values():
        kinds.append([members[0]])
        for n in members[1:]:
            if speed[n] < _SAME_KIND * speed[kinds[-1][0]]:
                kinds.append([])
            kinds[-1].append(n)

    def rank(kind: list[int]) -> tuple[int, ...]:
        # The design comes first: a little core can clock higher than a big one, and where the device
        # tree has no figures the kernel's capacities follow the clock. Big cores are numbered last.
        n = kind[0]
        return n not in atoms, arm.tier(cores[n]), speed[n], n

    return [sorted(kind) for kind in sorted(kinds, key=rank, reverse=True)]


def _per_core(cores: Mapping[int, Core], files: Mapping[str, str], name: str) -> dict[int, int]:
    """A figure of every core; empty if one lacks it or it tells none apart."""
    texts = {n: files.get(f"sys/devices/system/cpu/cpu{n}/{name}", "").strip() for n in cores}
    if len(set(texts.values())) == 1 or not all(re.fullmatch("[0-9]{1,18}", t) for t in texts.values()):
        return {}
    return {n: int(text) for n, text in texts.items()}
