"""Each kind of device gets its own instruction, and computes the right answer with it."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from farm import OnnxModel
from farm.compiler.explain import explain
from farm.core.errors import Unsupported
from farm.core.lab.device import Backend
from farm.core.runs.workload import Matmul
from farm.engines.build import build
from farm.measure.verify import verify
from tests.compiler.gpu import platforms
from tests.compiler.quantized import models
from tests.compiler.running import expected, request, run
from tests.gpu import drivers, sessions
from tests.support import lab

FLAGS = set(Path("/proc/cpuinfo").read_text().split())
ARM = {"kind": "llvm", "mtriple": "aarch64-linux-gnu"}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return OnnxModel(models.mixed(tmp_path_factory.mktemp("model")))


@pytest.mark.parametrize(
    ("cpu", "compute", "instruction", "flag"),
    [
        ("cascadelake", "int8", r"vpdpbusd.*zmm", "avx512_vnni"),
        ("cooperlake", "bfloat16", r"vdpbf16ps", "avx512_bf16"),
        slow("alderlake", "int8", r"vpdpbusd.*ymm", "avx_vnni"),
        slow("skylake-avx512", "int8", r"vpmaddwd.*zmm", "avx512bw"),
        slow("haswell", "int8", r"vpmaddwd.*ymm", "avx2"),
        slow("nehalem", "int8", r"pmaddwd", "sse4_2"),
        slow("sapphirerapids", "float16", r"vfmadd\d+ph", "avx512_fp16"),
    ],
)
def test_x86(model, cpu, compute, instruction, flag):
    asked = request(model, target={"kind": "llvm", "mcpu": cpu}, compute=compute)
    code = explain(asked, source=True).source
    assert re.search(instruction, code) and "pmaddubsw" not in code
    if flag not in FLAGS:
        pytest.skip(f"the instruction is there, but this CPU cannot run it without {flag}")
    artifact = build(asked)
    verify(run(artifact), expected(artifact), artifact.reference)


ARM_CASES = [
    slow("neoverse-v1", "int8", "smmla"),
    slow("cortex-a76", "int8", "sdot"),
    slow("cortex-a53", "int8", "sadalp"),
    slow("neoverse-v1", "bfloat16", "bfmmla"),
    slow("cortex-a76", "float16", r"fmla\s+v\d+\.8h"),
]


@pytest.mark.parametrize(("cpu", "compute", "instruction"), ARM_CASES)
def test_arm_under_qemu(open_fleet, tmp_path, model, cpu, compute, instruction):
    target = ARM | {"mcpu": cpu}
    assert re.search(instruction, explain(request(model, target=target, compute=compute), source=True).source)
    emulated = lab.emulated_arm("max" if cpu == "neoverse-v1" else cpu)
    fleet = open_fleet(arm={"local": True, "workdir": str(tmp_path), "target": target, **emulated})
    (arg,) = build(request(model, target=target, compute=compute)).args
    np.savez(tmp_path / "samples.npz", x=np.random.default_rng(0).uniform(-1, 1, (4, *arg.shape)))
    suite = lab.write(
        tmp_path / "suite.yaml", workloads={"m": {"onnx": str(model.onnx), "samples": "samples.npz"}}
    )
    (result,) = fleet.run(suite, computes=[compute], options=lab.QUICK).results
    assert (result.error, result.verified) == (None, True) and result.accuracy.cosine > 0.999


@pytest.mark.slow
def test_plain_neon_multiplies_in_16_bits_for_winograd(open_fleet, tmp_path):
    fleet = open_fleet(arm={"local": True, "workdir": str(tmp_path), **lab.emulated_arm("cortex-a53")})
    (result,) = fleet.run(models.convolutions(tmp_path, 64, 28), computes=["int8"], options=lab.QUICK).results
    assert result.verified and "smlal" in str(result.rules)


@pytest.mark.parametrize(
    ("arch", "compute", "rule"),
    [
        ("sm_87", "int8", "gpu-dot-product"),
        slow("sm_53", "int8", "gpu-dot-product"),
        slow("sm_87", "float16", "gpu-tensor-cores"),
    ],
)
def test_cuda_in_the_emulator(monkeypatch, tmp_path, model, arch, compute, rule):
    emulator = drivers.Emulator(tmp_path)
    monkeypatch.setenv("FARM_NVCC", str(emulator.nvcc))
    artifact = build(replace(request(model, compute=compute), platform=platforms.cuda(arch, sessions.ARCH)))
    assert rule in {kernel.rule for kernel in artifact.kernels}
    with sessions.session(Backend.CUDA, emulator.variables) as opened:
        opened.verify(artifact)


@pytest.mark.parametrize("target", [sessions.MALI, slow("opencl")], ids=str)
def test_opencl_on_pocl(model, target):
    artifact = build(request(model, target=target, compute="int8"))
    assert {kernel.concern for kernel in artifact.kernels} == {None}
    assert b"arm_dot(" in (artifact.folder / "library.so").read_bytes()
    with sessions.pocl_session() as opened:
        opened.verify(artifact)


@pytest.mark.parametrize(
    ("target", "compute", "reason"),
    [
        ({"kind": "llvm", "mcpu": "haswell"}, "float16", "no float16 arithmetic"),
        (ARM | {"mcpu": "cortex-a76"}, "bfloat16", "no bfloat16 arithmetic"),
        ("opencl", "bfloat16", "no bfloat16 code for GPUs"),
    ],
)
def test_a_device_without_the_type_says_so(model, target, compute, reason):
    with pytest.raises(Unsupported, match=reason):
        build(request(model, target=target, compute=compute))


def test_only_a_float_model_takes_another_precision(tmp_path):
    with pytest.raises(Unsupported, match="whole models"):
        build(request(Matmul(), compute="int8"))
    with pytest.raises(Unsupported, match="quantised already"):
        build(request(OnnxModel(models.dynamic(models.products(tmp_path))), compute="int8"))
