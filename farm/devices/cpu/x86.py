"""x86 cores, which /proc/cpuinfo names by vendor, family and model."""

from __future__ import annotations

from collections.abc import Sequence

from farm.devices.cpu.cpuinfo import Core, CpuModel, attributes, number, shared_words

# Intel's family 6.
INTEL = {
    "core2": (0x0F, 0x16), "penryn": (0x17, 0x1D), "nehalem": (0x1A, 0x1E, 0x1F, 0x2E),
    "westmere": (0x25, 0x2C, 0x2F), "sandybridge": (0x2A, 0x2D), "ivybridge": (0x3A, 0x3E),
    "haswell": (0x3C, 0x3F, 0x45, 0x46), "broadwell": (0x3D, 0x47, 0x4F, 0x56),
    "skylake": (0x4E, 0x5E, 0x8E, 0x9E, 0xA5, 0xA6), "skylake-avx512": (0x55,), "cannonlake": (0x66,),
    "icelake-client": (0x7D, 0x7E), "icelake-server": (0x6A, 0x6C), "tigerlake": (0x8C, 0x8D),
    "rocketlake": (0xA7,), "alderlake": (0x97, 0x9A), "raptorlake": (0xB7, 0xBA, 0xBF),
    "meteorlake": (0xAA, 0xAC), "arrowlake": (0xB5, 0xC5), "arrowlake-s": (0xC6,), "lunarlake": (0xBD,),
    "pantherlake": (0xCC,), "sapphirerapids": (0x8F,), "emeraldrapids": (0xCF,), "graniterapids": (0xAD,),
    "graniterapids-d": (0xAE,), "silvermont": (0x37, 0x4A, 0x4C, 0x4D, 0x5A, 0x5D),
    "goldmont": (0x5C, 0x5F), "wildcatlake": (0xD5,),
    "goldmont-plus": (0x7A,), "tremont": (0x86, 0x8A, 0x96, 0x9C), "gracemont": (0xBE,),
    "sierraforest": (0xAF,), "grandridge": (0xB6,), "clearwaterforest": (0xDD,),
}  # fmt: skip
INTEL_FAMILIES = {18: "novalake", 19: "diamondrapids"}
# By family, then by the first model of each run of models.
AMD = {
    0x10: {0x00: "amdfam10"},
    0x14: {0x00: "btver1"},
    0x15: {0x00: "bdver1", 0x02: "bdver2", 0x30: "bdver3", 0x60: "bdver4"},
    0x16: {0x00: "btver2"},
    0x17: {0x00: "znver1", 0x30: "znver2"},
    0x19: {0x00: "znver3", 0x10: "znver4", 0x20: "znver3", 0x60: "znver4"},
    0x1A: {0x00: "znver5"},
}

# The kernel's flag for each LLVM feature that compiled kernels can use. The model is not enough:
# Pentiums, Celerons and virtual machines lack some of what their model implies.
FEATURES = {
    "sse3": "pni", "ssse3": "ssse3", "sse4.1": "sse4_1", "sse4.2": "sse4_2", "sse4a": "sse4a",
    "popcnt": "popcnt", "lzcnt": "abm", "bmi": "bmi1", "bmi2": "bmi2", "adx": "adx", "movbe": "movbe",
    "tbm": "tbm", "gfni": "gfni", "avx": "avx", "f16c": "f16c", "fma": "fma", "fma4": "fma4", "xop": "xop",
    "avx2": "avx2", "avxvnni": "avx_vnni", "avx512f": "avx512f", "avx512cd": "avx512cd",
    "avx512dq": "avx512dq", "avx512bw": "avx512bw", "avx512vl": "avx512vl", "avx512ifma": "avx512ifma",
    "avx512vbmi": "avx512vbmi", "avx512vbmi2": "avx512_vbmi2", "avx512vnni": "avx512_vnni",
    "avx512bitalg": "avx512_bitalg", "avx512vpopcntdq": "avx512_vpopcntdq", "avx512bf16": "avx512_bf16",
    "avx512fp16": "avx512_fp16", "amx-tile": "amx_tile", "amx-int8": "amx_int8", "amx-bf16": "amx_bf16",
}  # fmt: skip

_V2 = {"pni", "ssse3", "sse4_1", "sse4_2", "popcnt", "cx16", "lahf_lm"}
_V3 = _V2 | {"avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "abm", "movbe", "xsave"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_LEVELS = {"x86-64-v4": _V4, "x86-64-v3": _V3, "x86-64-v2": _V2, "x86-64": set()}


def model(cores: Sequence[Core]) -> CpuModel:
    flags = shared_words(cores, "flags")
    mcpu = _mcpu(cores[0], flags)
    level = next(name for name, needed in _LEVELS.items() if flags >= needed)
    name = " ".join(cores[0].get("model name", "x86").split())
    return CpuModel(name, mcpu or level, attributes(flags, FEATURES), known=mcpu is not None)


def _mcpu(core: Core, flags: frozenset[str]) -> str | None:
    vendor, family, member = core.get("vendor_id"), number(core, "cpu family"), number(core, "model")
    if family is None or member is None:
        return None
    if vendor == "AuthenticAMD":
        runs = [name for first, name in AMD.get(family, {}).items() if member >= first]
        return runs[-1] if runs else None
    if vendor != "GenuineIntel":
        return None
    if family != 6:
        return INTEL_FAMILIES.get(family)
    name = next((name for name, members in INTEL.items() if member in members), None)
    # Three generations of Xeon share one model number.
    if name == "skylake-avx512" and "avx512_vnni" in flags:
        return "cooperlake" if "avx512_bf16" in flags else "cascadelake"
    return name
