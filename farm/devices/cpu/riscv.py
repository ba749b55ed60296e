"""RISC-V cores, which /proc/cpuinfo describes by an ISA string."""

from __future__ import annotations

import re
from collections.abc import Sequence

from farm.devices.cpu.cpuinfo import Core, CpuModel, attributes

CORES = {
    "sifive,u54-mc": "sifive-u54",
    "sifive,u74-mc": "sifive-u74",
    "sifive,bullet0": "sifive-u74",
    "sifive,p550": "sifive-p550",
    "spacemit,x60": "spacemit-x60",
}
FEATURES = {name: name for name in ("m", "a", "f", "d", "c", "v", "zba", "zbb", "zbs", "zfh", "zvfh")}
_THEAD = "0x5b7"


def model(cores: Sequence[Core]) -> CpuModel:
    uarch = cores[0].get("uarch", "")
    mattr = attributes(frozenset.intersection(*map(_extensions, cores)), FEATURES)
    mcpu = CORES.get(uarch, "generic-rv64")
    return CpuModel(uarch or "RISC-V", mcpu, mattr, known=uarch in CORES, options={"mabi": "lp64d"})


def _extensions(core: Core) -> frozenset[str]:
    letters, *named = re.sub(r"^rv\d+", "", core.get("isa", "").lower()).split("_")
    found = {*letters.replace("g", "imafd"), *named}
    # T-Head's vendor kernels say "v" for a draft of the vector extension that LLVM's code does not run on.
    if (core.get("mvendorid") == _THEAD or "0.7" in core.get("cpu-vector", "")) and "zve64d" not in found:
        found.discard("v")
    return frozenset(found)
