"""Arm cores, which /proc/cpuinfo names by implementer and part."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum

from farm.devices.cpu.cpuinfo import Core, CpuModel, attributes, number, shared_words


class Tier(IntEnum):
    """Orders the kinds of core on one chip, where the kernel gives no capacities."""

    LITTLE = 0
    BIG = 1
    PRIME = 2


_ARM, _BROADCOM, _CAVIUM, _FUJITSU, _HISILICON = 0x41, 0x42, 0x43, 0x46, 0x48
_NVIDIA, _QUALCOMM, _APPLE, _MICROSOFT, _AMPERE = 0x4E, 0x51, 0x61, 0x6D, 0xC0
_APPLIED_MICRO, _PHYTIUM = 0x50, 0x70
_MAKERS = {_APPLIED_MICRO: "X-Gene", _PHYTIUM: "Phytium"}

# LLVM's name by implementer and part, for each tier.
_LITTLE = {
    _ARM: {
        0xB76: "arm1176jzf-s", 0xC05: "cortex-a5", 0xC07: "cortex-a7", 0xD01: "cortex-a32",
        0xD02: "cortex-a34", 0xD03: "cortex-a53", 0xD04: "cortex-a35", 0xD05: "cortex-a55",
        0xD06: "cortex-a65", 0xD43: "cortex-a65ae", 0xD46: "cortex-a510", 0xD4A: "neoverse-e1",
        0xD80: "cortex-a520", 0xD88: "cortex-a520ae", 0xD8F: "cortex-a320", 0xD8A: "c1-nano",
    },
    _BROADCOM: {0x100: "cortex-a53"},
    _PHYTIUM: {0x303: "cortex-a53"},
    # LLVM has no Denver. A Jetson TX2 keeps its two apart, and runs work on its four Cortex-A57.
    _NVIDIA: {0x000: "cortex-a57", 0x003: "cortex-a57"},
    _QUALCOMM: {0x201: "kryo", 0x211: "kryo", 0x801: "cortex-a53", 0x803: "cortex-a55", 0x805: "cortex-a55"},
    _APPLE: {
        **dict.fromkeys((0x022, 0x024, 0x028), "apple-a14"),
        **dict.fromkeys((0x032, 0x034, 0x038), "apple-a15"),
    },
}  # fmt: skip
_BIG = {
    _ARM: {
        0xC08: "cortex-a8", 0xC09: "cortex-a9", 0xC0D: "cortex-a17", 0xC0E: "cortex-a17",
        0xC0F: "cortex-a15", 0xD07: "cortex-a57", 0xD08: "cortex-a72", 0xD09: "cortex-a73",
        0xD0A: "cortex-a75", 0xD0B: "cortex-a76", 0xD0C: "neoverse-n1", 0xD0D: "cortex-a77",
        0xD0E: "cortex-a76ae", 0xD40: "neoverse-v1", 0xD41: "cortex-a78", 0xD42: "cortex-a78ae",
        0xD47: "cortex-a710", 0xD49: "neoverse-n2", 0xD4B: "cortex-a78c", 0xD4D: "cortex-a715",
        0xD4F: "neoverse-v2", 0xD81: "cortex-a720", 0xD83: "neoverse-v3ae", 0xD84: "neoverse-v3",
        0xD87: "cortex-a725", 0xD89: "cortex-a720ae", 0xD8E: "neoverse-n3", 0xD8B: "c1-pro",
    },
    _CAVIUM: {0x0A1: "thunderxt88", 0x0A2: "thunderxt81", 0x0A3: "thunderxt83", 0x0AF: "thunderx2t99"},
    _FUJITSU: {0x001: "a64fx"},
    _HISILICON: {0xD01: "tsv110", 0xD02: "tsv110", 0xD40: "cortex-a76"},
    _NVIDIA: {0x004: "carmel", 0x010: "olympus"},
    _QUALCOMM: {
        0x001: "oryon-1", 0x205: "kryo", 0x800: "cortex-a73", 0x802: "cortex-a75", 0x804: "cortex-a76",
        0xC00: "falkor",
    },
    _APPLE: {
        **dict.fromkeys((0x023, 0x025, 0x029), "apple-a14"),
        **dict.fromkeys((0x033, 0x035, 0x039), "apple-a15"),
    },
    # LLVM knows neither maker, so these get the nearest of Arm's own cores.
    _APPLIED_MICRO: {0x000: "cortex-a57"},
    _PHYTIUM: dict.fromkeys((0x660, 0x661, 0x662, 0x663, 0x664, 0x862), "cortex-a72"),
    _MICROSOFT: {0xD49: "neoverse-n2"},
    _AMPERE: {0xAC3: "ampere1", 0xAC4: "ampere1a", 0xAC5: "ampere1b"},
}  # fmt: skip
_PRIME = {
    _ARM: {
        0xD44: "cortex-x1", 0xD48: "cortex-x2", 0xD4C: "cortex-x1c", 0xD4E: "cortex-x3",
        0xD82: "cortex-x4", 0xD85: "cortex-x925", 0xD8C: "c1-ultra", 0xD90: "c1-premium",
    },
}  # fmt: skip
PARTS: dict[tuple[int | None, int | None], tuple[str, Tier]] = {
    (implementer, part): (mcpu, tier)
    for tier, table in zip(Tier, (_LITTLE, _BIG, _PRIME), strict=True)
    for implementer, parts in table.items()
    for part, mcpu in parts.items()
}

_ONLY_32_BIT = {"arm1176jzf-s", *(f"cortex-a{n}" for n in (5, 7, 8, 9, 15, 17, 32))}
_ALSO_32_BIT = {"neoverse-n1", *(f"cortex-a{n}" for n in (35, 53, 55, 57, 72, 73, 75, 76, 77, 78))}

# The kernel's flags that each LLVM feature needs. A core's name is not enough: vendors leave options
# out (a Pi 4 has no crypto), and kernels and hypervisors turn them off.
FEATURES_64 = {
    "fp-armv8": "fp", "neon": "asimd", "crc": "crc32", "aes": "aes pmull", "sha2": "sha1 sha2",
    "crypto": "aes pmull sha1 sha2", "sha3": "sha3 sha512", "sm4": "sm3 sm4", "lse": "atomics",
    "rdm": "asimdrdm", "rcpc": "lrcpc", "rcpc-immo": "ilrcpc", "fullfp16": "fphp asimdhp",
    "fp16fml": "asimdfhm", "dotprod": "asimddp", "jsconv": "jscvt", "complxnum": "fcma",
    "fptoint": "frint", "i8mm": "i8mm", "bf16": "bf16", "sve": "sve", "sve2": "sve2", "sme": "sme",
    "mops": "mops", "cssc": "cssc",
}  # fmt: skip
FEATURES_32 = {
    "vfp2": "vfp", "vfp3d16": "vfpv3", "vfp4d16": "vfpv4", "neon": "neon", "hwdiv": "idivt",
    "hwdiv-arm": "idiva", "crc": "crc32", "aes": "aes pmull", "sha2": "sha1 sha2",
    "fullfp16": "fphp asimdhp", "dotprod": "asimddp",
}  # fmt: skip
_IMPLIED_BY_ASIMD = frozenset({"vfp", "vfpv3", "vfpv4", "neon", "idiva", "idivt"})


def part(core: Core) -> tuple[int | None, int | None]:
    return number(core, "cpu implementer"), number(core, "cpu part")


def tier(core: Core) -> Tier:
    """An unknown core is likely to be newer than the table, and new cores come beside old little ones."""
    return PARTS.get(part(core), ("", Tier.BIG))[1]


def model_64(cores: Sequence[Core]) -> CpuModel:
    """For running on all of `cores`, tuned for the first."""
    mcpu = PARTS.get(part(cores[0]), ("", None))[0]
    # Linux on AArch64 requires these, whatever a damaged or 32-bit view of cpuinfo says.
    mattr = attributes(shared_words(cores, "features") | {"fp", "asimd"}, FEATURES_64)
    if not mcpu or mcpu in _ONLY_32_BIT:
        return CpuModel(_unknown(cores[0]), "generic", mattr, known=False)
    return CpuModel(_MAKERS.get(part(cores[0])[0] or 0) or _title(mcpu), mcpu, mattr)


def model_32(cores: Sequence[Core]) -> CpuModel:
    mcpu = PARTS.get(part(cores[0]), ("", None))[0]
    flags = shared_words(cores, "features")
    mattr = attributes(flags | _IMPLIED_BY_ASIMD if "asimd" in flags else flags, FEATURES_32)
    options = {"mfloat-abi": "hard"}
    if mcpu not in _ONLY_32_BIT | _ALSO_32_BIT:
        return CpuModel(_title(mcpu) or _unknown(cores[0]), "generic", mattr, known=False, options=options)
    return CpuModel(_title(mcpu), mcpu, mattr, options=options)


def _title(mcpu: str) -> str:
    family, dash, member = mcpu.partition("-")
    return family.capitalize() + dash + member.upper()


def _unknown(core: Core) -> str:
    return f"Arm core {core.get('cpu implementer', '?')}/{core.get('cpu part', '?')}"
