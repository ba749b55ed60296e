"""The CUDA code, run by the emulator. It checks every access for bounds, alignment and races."""

import dataclasses
import re

import pytest

from farm.compiler.gpu import cubin
from farm.core.errors import WrongResult
from farm.core.lab.device import Backend
from farm.core.runs.artifact import BuildRequest
from farm.core.runs.variant import Variant
from farm.core.runs.workload import Conv2d, Matmul, Network, Workload
from farm.engines.build import build
from tests.compiler.gpu import platforms
from tests.gpu import drivers, kernels
from tests.gpu.sessions import ARCH, from_python, session
from tests.support import lab

SMALL = {"in_channels": 16, "out_channels": 24, "height": 9, "width": 11}
STEM = {"in_channels": 3, "out_channels": 10, "height": 20, "width": 20, "kernel": (7, 7), "stride": (2, 2)}
DEPTHWISE = {"in_channels": 32, "out_channels": 32, "height": 14, "width": 14, "groups": 32}
PRODUCT = Matmul(m=64, n=64, k=96)


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    made = drivers.Emulator(tmp_path_factory.mktemp("emulator"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FARM_NVCC", str(made.nvcc))
        yield made


@pytest.fixture
def verified(emulator):
    def verify(definition, multiprocessors=16, arch="sm_87"):
        platform = platforms.cuda(arch, ARCH, multiprocessors=multiprocessors)
        artifact = build(BuildRequest(Workload("test", definition), Variant(), platform))
        with session(Backend.CUDA, emulator.variables) as opened:
            opened.verify(artifact)
        return artifact

    return verify


@pytest.fixture
def edit(monkeypatch, tmp_path, emulator):
    """Changes the source on its way to the compiler. The broken artifacts get keys of their own."""

    def edit_(pattern, replacement):
        real = cubin.compile_source

        def compile_edited(source, platform):
            edited, count = re.subn(pattern, replacement, source, count=1, flags=re.DOTALL)
            assert count == 1
            return real(edited, platform)

        monkeypatch.setattr(cubin, "compile_source", compile_edited)

    (tmp_path / "nvcc").symlink_to(emulator.nvcc)
    monkeypatch.setenv("FARM_NVCC", str(tmp_path / "nvcc"))
    return edit_


def rules(artifact):
    return {kernel.rule for kernel in artifact.kernels} - {"gpu-elementwise"}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("definition", "rule"),
    [
        (Matmul(m=67, n=35, k=301), "gpu-matmul"),
        (Conv2d(**SMALL, dtype="float16"), "gpu-tensor-cores"),
        slow(Matmul("dense", m=256, n=512, k=72), "gpu-matmul"),
        slow(Matmul(m=512, n=512, k=64, dtype="float16"), "gpu-tensor-cores"),
        slow(Matmul("dense", m=33, n=70, k=515, dtype="float16"), "gpu-tensor-cores"),
        slow(Matmul("dense", m=1, n=100, k=512), "gpu-gemv"),
        slow(Conv2d(**STEM), "gpu-matmul"),
        slow(Conv2d(**STEM, dtype="float16"), "gpu-tensor-cores"),
        slow(Conv2d(**SMALL, groups=2, batch=3, dilation=(2, 3)), "gpu-matmul"),
        slow(Conv2d(**SMALL, algorithm="winograd"), "gpu-matmul"),
        slow(Conv2d(**DEPTHWISE, stride=(2, 2)), "gpu-depthwise"),
        slow(Conv2d(**DEPTHWISE, dtype="float16"), "gpu-depthwise"),
    ],
    ids=str,
)
def test_operators_are_right(verified, definition, rule):
    assert rule in rules(verified(definition))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(("arch", "multiprocessors"), [("sm_72", 8), ("sm_90", 132)])
@pytest.mark.parametrize("model", ["resnet18", "mobilenet_v2"])
def test_networks_are_right(verified, model, arch, multiprocessors, dtype):
    artifact = verified(Network(model, image_size=64, dtype=dtype), multiprocessors, arch)
    assert {kernel.concern for kernel in artifact.kernels} == {None}


@pytest.mark.parametrize("name", ["transformer", slow("half_transformer"), slow("attention_pieces")])
def test_a_transformers_layers_are_right(verified, name):
    assert {kernel.concern for kernel in verified(from_python(name)).kernels} == {None}


@pytest.mark.slow
def test_fast_math_would_make_a_spelled_out_normalisation_nan(verified, edit, monkeypatch):
    monkeypatch.setattr(cubin, "_OPTIONS", ("--use_fast_math",))
    with pytest.raises(WrongResult, match="it is nan"):
        verified(from_python("transformer"))


@pytest.mark.parametrize(
    ("definition", "pattern", "replacement", "fault"),
    [
        (PRODUCT, r"    __syncthreads\(\);", "", "reads shared memory that nothing wrote"),
        slow(PRODUCT, r"\(i_\d+ \+ 1\) & 1\) \* ", "(0) & 1) * ", "that thread .* with no barrier between"),
        (
            PRODUCT,
            r"\(a_ptr \+ ",
            "(a_ptr - 4 + ",
            "reads out of bounds: 16 bytes at -16 of a buffer of 24576",
        ),
        slow(PRODUCT, r"\(a_ptr \+ ", "(a_ptr + 1 + ", "misaligned access of 16 bytes"),
        slow(PRODUCT, r"left_ptr\[\d+\];", "left_ptr[64];", "writes out of bounds.* shared array"),
        slow(
            dataclasses.replace(PRODUCT, dtype="float16"), r"  __syncthreads\(\);", "", "shared memory that"
        ),
    ],
    ids=["barrier", "one buffer", "bounds", "alignment", "shared bounds", "tensor cores"],
)
def test_a_broken_kernel_is_caught(verified, edit, definition, pattern, replacement, fault):
    edit(pattern, replacement)
    with pytest.raises(Exception, match=fault):
        verified(definition, multiprocessors=1)


def test_a_run_goes_the_whole_way_and_times_a_model_as_one_graph(emulator, sshd, tmp_path):
    device = sshd.entry(backend="cuda", arch=ARCH, emulator=str(emulator.program))
    inventory = lab.write(tmp_path / "lab.yaml", devices={"gpu": device})
    workloads = {name: {"python": f"{kernels.__file__}:{name}"} for name in ("small_network", "overrun")}
    suite = lab.write(tmp_path / "suite.yaml", workloads=workloads)
    before = len(emulator.calls())
    network, overrun = lab.cli_json("run", suite, "-i", inventory, "--processes", 2, status=1)["results"]
    assert (network["status"], network["verified"], network["marks"]) == ("ok", True, ["emulated"])
    assert overrun["status"] in ("wrong_result", "crashed")
    steps = [call.split()[0] for call in emulator.calls()[before:] if "main_kernel" not in call]
    # Each process launches the kernels singly for its first call alone.
    assert steps.count("launch") == steps.count("capture") > 0
    assert steps.count("graph") > len(network["samples_seconds"])
