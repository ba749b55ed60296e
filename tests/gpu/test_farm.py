"""GPU devices as a user meets them: an inventory, a real SSH server, and PoCL behind it."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tvm

from farm.core.lab.device import Backend
from farm.toolchain import plugins, wheels
from tests.compiler import onnx_models
from tests.compiler.cpu import patterns
from tests.gpu import drivers, kernels
from tests.gpu.sessions import ARCH, exported, need_pocl
from tests.support.lab import QUICK, SMALL_MATMUL, write
from tests.support.programs import need

CONV = {"op": "conv2d", "in_channels": 8, "out_channels": 8, "height": 12, "width": 12}


def python(name):
    return {"python": f"{kernels.__file__}:{name}"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("gpus")


@pytest.fixture(scope="module")
def pocl(sshd):
    """Makes an inventory's entry for PoCL, with the programs that it compiled kept between test runs."""
    variables = need_pocl() | {"POCL_CACHE_DIR": str(Path(os.environ["FARM_CACHE"], "pocl"))}
    # Unlike a GPU's driver, PoCL runs a linker.
    variables["PATH"] = str(Path(need("ld", "binutils")).parent)

    def entry(env=(), **keys):
        return sshd.entry(
            **{"backend": "opencl", "allow_cpu_opencl": True, **keys}, env=variables | dict(env)
        )

    return entry


@pytest.fixture(scope="module")
def nvidia(folder):
    return drivers.StandIn(folder / "nvidia", drivers.cuda())


@pytest.fixture(scope="module")
def own_build(folder):
    """A device's own TVM build. The wheel has no OpenCL runtime, so ours plays that part."""
    build = folder / "own-tvm"
    build.mkdir()
    for library in wheels.runtime_libraries(ARCH):
        (build / library.name).symlink_to(library)
    shutil.copy(plugins.plugin(Backend.OPENCL, ARCH), build / "libtvm_runtime_opencl.so")
    return build


@pytest.fixture(scope="module")
def fleet(open_fleet, sshd, pocl, nvidia, own_build):
    return open_fleet(
        pocl=pocl(),
        mali=pocl(target="opencl -device=mali"),
        narrow=pocl(
            env={"POCL_MAX_WORK_GROUP_SIZE": "16"}, target={"kind": "opencl", "max_num_threads": 256}
        ),
        small=pocl(env={"POCL_MEMORY_LIMIT": "1"}),
        own=pocl(runtime_dir=str(own_build)),
        cpu_only=pocl(allow_cpu_opencl=False),
        no_library=pocl(env={"FARM_GPU_LIBRARY": "libabsent.so"}),
        orin=sshd.entry(backend="cuda", env=nvidia.variables),
        hopper=sshd.entry(backend="cuda", index=1, env=nvidia.variables),
        mistaken=sshd.entry(backend="cuda", env=nvidia.variables, target={"kind": "cuda", "arch": "sm_90"}),
    )


@pytest.fixture
def run(fleet, folder):
    def run_(devices, **workloads):
        return fleet.run(write(folder / "suite.yaml", workloads=workloads), devices, options=QUICK).results

    return run_


def assert_verified(results):
    assert [(result.status, result.error, result.verified) for result in results] == [
        ("ok", None, True)
    ] * len(results)
    assert all(result.median_seconds > 0 and result.cpu_opencl for result in results)


@pytest.mark.parametrize(
    ("device", "matmul", "conv"),
    [
        pytest.param("pocl", "gpu-matmul", "gpu-matmul", marks=pytest.mark.slow),
        ("mali", "mali-matmul", "mali-conv"),
    ],
)
def test_operators_and_a_network_are_verified_and_name_their_rules(run, device, matmul, conv):
    results = run(
        device,
        matmul=SMALL_MATMUL,
        direct=CONV,
        winograd=CONV | {"algorithm": "winograd"},
        network=python("small_network"),
    )
    assert_verified(results)
    for result, rule in zip(results, (matmul, conv, matmul, conv), strict=True):
        assert rule in result.rules
        assert result.target["kind"] == "opencl"


def test_kernels_are_compiled_within_the_probed_limit_even_against_the_target(run):
    assert_verified(run("narrow", matmul=SMALL_MATMUL, rows=python("centred_rows")))


def test_a_write_past_a_gpu_kernels_output_is_found(run):
    (result,) = run("pocl", overrun=python("overrun") | {"reference": f"{kernels.__file__}:same"})
    assert result.status == "wrong_result" and "past the end of argument 1" in result.error


def test_a_gpu_kernel_that_skips_its_work_is_refused_or_timed_in_full(run):
    skips, in_place = run("pocl", skips=python("copies_unless_done"), in_place=python("halves"))
    assert_verified([in_place])
    if skips.error:
        assert skips.error.startswith("it does less work when it is called again")
    else:  # Its calls were long enough to be restored. No core does its 200,000 dependent steps this quickly.
        assert min(skips.processes[0].samples_seconds) > 150e-6


def test_a_users_oversized_work_group_is_refused_with_the_limit(run):
    (result,) = run("narrow", wide=python("too_wide"))
    assert result.status == "unsupported"
    assert "8192 threads in a work group, and the limit is 16" in result.error


def test_float16_is_unsupported_exactly_where_the_device_lacks_it(run):
    (result,) = run("pocl", half=SMALL_MATMUL | {"dtype": "float16"})
    if result.status != "ok":  # PoCL has float16 from version 4, on some CPUs.
        assert result.status == "unsupported"
        assert "cl_khr_fp16" in result.error
    assert result.verified is (result.status == "ok")


def test_a_missing_library_and_a_platform_without_a_gpu_say_what_to_do(run):
    results = {result.device: result for result in run(["cpu_only", "no_library"], matmul=SMALL_MATMUL)}
    assert {result.status for result in results.values()} == {"unreachable"}
    assert "allow_cpu_opencl: true" in results["cpu_only"].error
    assert "Install the GPU's driver (libmali" in results["no_library"].error


@pytest.mark.slow
def test_tensors_beyond_the_gpus_memory_end_one_job_with_both_sizes(run):
    inside, argument, fitting = run(
        "small", inside=python("huge_workspace"), argument=python("huge_output"), fitting=SMALL_MATMUL
    )
    assert (inside.status, argument.status, fitting.status) == ("out_of_memory", "out_of_memory", "ok")
    assert f"{2**38} bytes" in inside.error
    assert f"at most {2**28} bytes" in inside.error
    assert "4,096 MiB" in argument.error
    assert "1,024 MiB" in argument.error


def test_a_microsecond_kernel_is_launched_a_bounded_number_of_times(run):
    results = run("pocl", tiny=python("tiny"))
    assert_verified(results)
    assert all(1 <= process.calls_per_sample <= 256 for process in results[0].processes)


def test_a_devices_own_tvm_build_is_used_instead_of_the_plug_in(run):
    assert_verified(run("own", matmul=SMALL_MATMUL))


def test_a_lease_reaches_the_gpu_as_device_zero(fleet, tmp_path):
    library = exported(kernels.increment(8), "opencl", tmp_path)
    with fleet.lease("pocl") as remote:
        remote.upload(str(library))
        tensors = [tvm.runtime.tensor(np.ones((2, 8), "float32"), remote.cl(0)) for _ in range(2)]
        remote.load_module(library.name)["main"](*tensors)
        np.testing.assert_array_equal(tensors[1].numpy(), np.full((2, 8), 2))


def test_two_nvidia_generations_get_their_own_code_and_a_stand_in_never_passes(run, nvidia):
    results = {result.device: result for result in run(["orin", "hopper", "mistaken"], tiny=python("tiny"))}
    assert [results[name].target["arch"] for name in ("orin", "hopper")] == ["sm_87", "sm_90"]
    assert [results[name].status for name in ("orin", "hopper")] == ["wrong_result", "wrong_result"]
    assert set(nvidia.calls("context")) == {"context 0", "context 1"}
    assert results["mistaken"].status == "unsupported"
    assert "set the target's arch to sm_87" in results["mistaken"].error
    assert results["mistaken"].bytes_sent == 0


@pytest.mark.slow
@pytest.mark.parametrize("device", ["pocl", "mali"])
def test_the_whole_of_resnet18(run, device):
    assert_verified(run(device, resnet18={"model": "resnet18"}))


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_aarch64_plug_in_on_arm64_pocl(open_fleet, pocl, folder):
    if "FARM_TEST_ARM64_SYSROOT" not in os.environ:
        pytest.skip("run tests/gpu/arm64_sysroot.sh FOLDER, and set FARM_TEST_ARM64_SYSROOT to it")
    root = Path(os.environ["FARM_TEST_ARM64_SYSROOT"]).absolute()
    # PoCL links each kernel by running `ld`, which under qemu-user must be a program for this machine.
    linker = folder / "ld"
    cross_linker = need("aarch64-linux-gnu-ld", "binutils-aarch64-linux-gnu")
    search = " ".join(
        f"-L{path}" for path in [root / "usr/lib/aarch64-linux-gnu", *root.glob("usr/lib/gcc/*/*")]
    )
    linker.write_text(f'#!/bin/sh\nexec {cross_linker} --sysroot={root} {search} "$@"\n')
    linker.chmod(0o755)
    emulator = f"{need('qemu-aarch64', 'qemu-user')} -cpu cortex-a72 -L {root}"
    # qemu redirects only some calls into the root, so PoCL must find its files by their real path.
    emulator += f" -E LD_LIBRARY_PATH={root}/usr/lib/aarch64-linux-gnu"
    variables = {"POCL_CACHE_DIR": str(folder / "arm-pocl"), "PATH": str(folder)}
    board = open_fleet(board=pocl(variables, arch="aarch64", emulator=emulator, target="opencl -device=mali"))
    workloads = {"matmul": SMALL_MATMUL, "conv": CONV, "too_large": python("huge_workspace")}
    *results, too_large = board.run(write(folder / "arm.yaml", workloads=workloads), options=QUICK).results
    assert_verified(results)
    assert all(result.emulated for result in results)
    # The error is a C++ exception that crosses from the plug-in into TVM.
    assert too_large.status == "out_of_memory"


@pytest.mark.slow
@pytest.mark.parametrize("device", ["pocl", "mali"])
def test_attention_recurrences_and_odd_convolutions_are_right(fleet, tmp_path, device):
    suite = write(tmp_path / "suite.yaml", workloads=patterns.suite(tmp_path))
    results = fleet.run(suite, device, options=QUICK).results
    assert {(each.workload, each.error) for each in results if not each.verified} == set()


def test_copies_can_be_timed_with_the_calls(fleet, folder):
    suite = write(folder / "suite.yaml", workloads={"mm": SMALL_MATMUL, "network": python("small_network")})
    results = fleet.run(suite, "pocl", copies=True, options=QUICK).results
    assert_verified(results)
    assert all(result.copies and "copies" in result.parameters for result in results)
    assert results[0].peak_gpu_memory_bytes >= 4 * (32 * 16 + 16 * 48 + 32 * 48)


def test_a_models_kernels_are_profiled_alone(fleet, folder):
    suite = write(folder / "suite.yaml", workloads={"network": python("small_network")})
    (profile,) = fleet.profile(suite, "pocl")
    assert profile.error is None and len(profile.kernels) > 1
    assert all(each.seconds > 0 for each in profile.kernels)


def test_layers_are_timed_alone_or_with_open_sizes_inside_the_model(fleet, folder):
    graph = """(float[n, 16] x) => (float[n, 16] y) { [first] a = MatMul(x, v) [second] y = MatMul(a, w) }"""
    model = str(onnx_models.write(folder / "layers.onnx", graph, v=(16, 16), w=(16, 16)))
    sizes = {name: {"onnx": model, "shapes": {"n": n}} for name, n in (("fixed", 8), ("open", "4..16"))}
    fixed, ranged = fleet.profile(write(folder / "suite.yaml", workloads=sizes), "pocl")
    for profile in (fixed, ranged):
        assert profile.error is None and [call.layer for call in profile.trace] == ["first", "second"]
    assert all(layer.of_peak for layer in fixed.layers)
    assert any("waited for after each kernel" in each for each in ranged.warnings)


def test_another_engine_says_why_it_cannot_use_a_gpu(fleet, folder):
    suite = write(folder / "suite.yaml", workloads={"mm": SMALL_MATMUL})
    mali, orin = fleet.run(suite, ["mali", "orin"], engines="onnxruntime", options=QUICK).results
    assert (mali.status, orin.status) == ("unsupported", "unsupported")
    assert "no opencl back end" in mali.error and "onnxruntime_dir" in orin.error
