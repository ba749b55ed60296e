"""LLVM only logs a CPU or a feature that it does not know, so the tables are checked against it."""

import pytest
import tvm
from tvm.target import codegen

from farm.core.lab.device import Device
from farm.devices.cpu import arm, identify, riscv, x86
from tests.devices.cpu import boards


def target_of(arch, core):
    return identify(boards.board(arch, [core]), Device("d")).platform.target


ARM_CORES = [boards.arm(part, "", implementer) for implementer, part in [*arm.PARTS, (0, 0)]]
CORES = {
    "aarch64": ARM_CORES,
    "armv7l": ARM_CORES,
    "x86_64": [
        *(boards.x86("GenuineIntel", 6, models[0]) for models in x86.INTEL.values()),
        *(
            boards.x86("AuthenticAMD", family, model)
            for family, models in x86.AMD.items()
            for model in models
        ),
        *(boards.x86("Other", 1, 1, flags) for flags in ("", boards.SSE, boards.AVX2, boards.AVX512)),
    ],
    "riscv64": [f"uarch : {uarch}\n" for uarch in (*riscv.CORES, "other")],
}


@pytest.mark.parametrize("arch", CORES)
def test_every_cpu_is_known(arch):
    targets = [target_of(arch, core) for core in CORES[arch]]
    bare = tvm.target.Target({"kind": "llvm", "mtriple": targets[0]["mtriple"]})
    assert {target["mcpu"] for target in targets} <= set(map(str, codegen.llvm_get_cpu_archlist(bare)))


@pytest.mark.parametrize(
    ("arch", "core"),
    [
        ("aarch64", boards.arm(0xD08, "fp asimd crc32")),
        ("aarch64", boards.arm(0xD0B, boards.V82)),
        ("aarch64", boards.arm(0xD4F, f"{boards.V82} ilrcpc jscvt fcma asimdfhm i8mm bf16")),
        ("aarch64", boards.arm(0, " ".join(arm.FEATURES_64.values()))),
        ("armv7l", boards.arm(0xC0F, boards.V7)),
        ("armv7l", boards.arm(0xC09, "vfp vfpv3")),
        ("armv7l", boards.arm(0, " ".join(arm.FEATURES_32.values()))),
        ("x86_64", boards.x86("GenuineIntel", 6, 143, boards.AVX2)),
        ("x86_64", boards.x86("Other", 1, 1, " ".join(x86.FEATURES.values()))),
        ("riscv64", "isa : rv64imafdcv_zba_zbb_zbs_zfh_zvfh\n"),
    ],
)
def test_llvm_ends_up_with_exactly_the_reported_features(arch, core):
    target = target_of(arch, core)
    enabled = set(map(str, codegen.llvm_get_cpu_features(tvm.target.Target(target))))
    assert [("+" if each[1:] in enabled else "-") + each[1:] for each in target["mattr"]] == target["mattr"]
