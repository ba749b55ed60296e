import json
import platform

import pytest

from farm.compiler.targets import resolve
from farm.core.errors import InputError
from farm.core.lab.device import Backend
from farm.core.lab.platform import Gpu, Platform

PI = {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "cortex-a72", "mattr": ["-aes"], "num-cores": 4}
BOARD = Platform(PI, "aarch64")
GPU = Gpu("Mali-G52", 1 << 30, 1 << 28, 384, 32768, float16=True)
MALI = Platform({"kind": "opencl", "host": PI}, "aarch64", Backend.OPENCL, GPU)


def test_a_bare_kind_takes_all_from_the_probe():
    assert resolve("llvm", BOARD) == BOARD


def test_a_chosen_cpu_does_not_inherit_the_probed_features():
    target = resolve({"kind": "llvm", "mcpu": "cortex-a76"}, BOARD).target
    assert target == {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "cortex-a76", "num-cores": 4}


def test_without_a_probe_it_is_this_machine():
    found = resolve("llvm", None)
    assert found.arch == platform.machine()
    assert found.target["mcpu"]


def test_a_tag_becomes_plain_json():
    found = resolve("raspberry-pi/4b-aarch64", None)
    assert (found.arch, found.target["mcpu"]) == ("aarch64", "cortex-a72")
    assert json.loads(json.dumps(found.target)) == found.target
    assert resolve(found.target, None) == found


def test_a_gpu_gets_its_host_limits_and_facts():
    found = resolve({"kind": "opencl", "device": "mali"}, MALI)
    assert (found.gpu, found.backend, found.target["host"]) == (GPU, Backend.OPENCL, PI)
    assert (found.target["max_num_threads"], found.target["max_shared_memory_per_block"]) == (384, 32768)
    assert resolve({"kind": "opencl", "max_num_threads": 64}, MALI).target["max_threads_per_block"] == 64


@pytest.mark.parametrize(
    ("spec", "probed", "message"),
    [
        ("raspberry-pi/4b-arch64", None, 'did you mean "raspberry-pi/4b-aarch64"'),
        ({"kind": "lvm"}, None, 'did you mean "llvm"'),
        ("vulkan", None, 'no target kind "vulkan"; choose from llvm, cuda, opencl'),
        ({"mcpu": "haswell"}, None, "has no kind"),
        ({"kind": "llvm", "mcpus": "haswell"}, None, 'no attribute "mcpus"; did you mean "mcpu"'),
        ({"kind": "llvm", "mcpu": "cortexa76"}, BOARD, 'unknown mcpu "cortexa76".*did you mean "cortex-a76"'),
        ({"kind": "llvm", "mcpu": "haswell"}, BOARD, 'unknown mcpu "haswell" for aarch64'),
        ({"kind": "llvm", "mcpu": "native"}, None, "leave mcpu out"),
        ({"kind": "llvm", "mattr": ["neon"]}, BOARD, r'did you mean "\+neon"'),
        ({"kind": "llvm", "num-cores": "many"}, None, "TVM refuses the target"),
        ({"kind": "llvm", "mtriple": "wasm32-unknown"}, None, "cannot build for mtriple"),
        ({"kind": "llvm", "mtriple": "x86_64-linux-gnu"}, BOARD, "is for x86_64.*the device is aarch64"),
        ({"kind": "opencl", "host": {"kind": "llvm", "mcpu": "cortexa76"}}, MALI, "unknown mcpu"),
        ("llvm", MALI, "kind is llvm, but the device's backend is opencl"),
        ("cuda", None, "give arch"),
        ({"kind": "cuda", "arch": "87"}, None, "no CUDA architecture"),
    ],
)
def test_mistakes_are_refused_with_a_way_out(spec, probed, message):
    with pytest.raises(InputError, match=message):
        resolve(spec, probed)
