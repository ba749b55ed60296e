"""From a driver, through `farm-gpu`, to a platform."""

import re

import pytest
import tvm

from farm.core.errors import Unreachable
from farm.core.lab.device import Backend, Device, RpcServer
from farm.core.lab.platform import Gpu, Platform
from farm.devices.gpu import device_index, environment, gpu_platform
from tests.gpu.sessions import describe, need_pocl

HOST = Platform({"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "cortex-a76"}, "aarch64")


def probed(variables, backend=Backend.OPENCL, **keys):
    device = Device("board", backend=backend, **keys)
    done = describe(backend, variables | environment(device))
    assert done.returncode == 0, done.stderr
    return gpu_platform(device, done.stdout, HOST)


def refusal(variables, backend=Backend.OPENCL, **keys):
    done = describe(backend, variables | environment(Device("board", backend=backend, **keys)))
    assert done.returncode == 1
    assert "farm-gpu" not in done.stdout
    (line,) = done.stderr.splitlines()
    return line


def test_a_mali_is_found_behind_a_cpu_an_empty_platform_and_a_banner(mali):
    platform = probed(mali.variables)
    assert platform.gpu == Gpu(
        "Mali-LODX r0p0", 2**30, 2**29, 384, 32768, True, "ARM", "2.1", float64=False, multiprocessors=4
    )
    assert (platform.arch, platform.backend) == ("aarch64", Backend.OPENCL)
    target = tvm.target.Target(dict(platform.target))
    assert "mali" in target.keys
    assert target.host.attrs["mcpu"] == "cortex-a76"
    assert target.attrs["max_threads_per_block"] == target.attrs["max_num_threads"] == 384
    assert target.attrs["max_shared_memory_per_block"] == 32768


@pytest.mark.parametrize(
    ("index", "name"), [(0, "Mali-LODX r0p0"), (1, "Mali-LODX r1p0"), (2, "stand-in CPU")]
)
def test_the_index_counts_gpus_across_platforms_and_then_allowed_cpus(mali, index, name):
    variables = mali.variables | {"STANDIN_GPUS": "2"}
    assert probed(variables, index=index, allow_cpu_opencl=True).gpu.name == name


def test_libmali_is_tried_when_the_icd_loader_has_no_gpu(mali):
    variables = need_pocl() | mali.variables | {"FARM_GPU_LIBRARY": ""}
    assert probed(variables, allow_cpu_opencl=True).gpu.name == "Mali-LODX r0p0"


def test_pocl_is_marked_as_a_cpu_and_is_no_mali():
    platform = probed(need_pocl(), allow_cpu_opencl=True)
    assert platform.gpu.is_cpu
    assert "device" not in platform.target


def test_each_nvidia_gpu_gets_its_own_architecture(nvidia):
    orin, hopper = (probed(nvidia.variables, Backend.CUDA, index=index) for index in (0, 1))
    assert (orin.target["arch"], hopper.target["arch"]) == ("sm_87", "sm_90")
    assert (orin.gpu.compute_capability, orin.gpu.driver) == ((8, 7), "12.2")
    assert orin.gpu.max_shared_memory_bytes == 163 * 1024
    assert tvm.target.Target(dict(orin.target)).attrs["max_shared_memory_per_block"] == 48 * 1024
    assert nvidia.calls("context") == []


def test_a_cpu_is_refused_with_the_fix():
    assert re.fullmatch(
        r'no OpenCL GPU \(found only ".+", a CPU\).*libmali.*allow_cpu_opencl: true\.', refusal(need_pocl())
    )


def test_a_loader_without_platforms_says_what_to_install(tmp_path):
    line = refusal(need_pocl() | {"OCL_ICD_VENDORS": str(tmp_path)}, allow_cpu_opencl=True)
    assert re.match(r"no OpenCL GPU \(.*lists no device\).*libmali.*/dev/mali0", line)


@pytest.mark.parametrize(
    ("backend", "message"),
    [(Backend.OPENCL, "no OpenCL library.*libmali.*ocl-icd"), (Backend.CUDA, "no NVIDIA driver.*Install it")],
)
@pytest.mark.parametrize(("library", "cause"), [("libabsent.so", "cannot open"), ("libm.so.6", "has no")])
def test_a_missing_or_wrong_library_says_what_to_install(backend, message, library, cause):
    line = refusal({"FARM_GPU_LIBRARY": library}, backend)
    assert re.match(message, line)
    assert cause in line


def test_an_nvidia_driver_without_a_gpu_says_what_to_check(nvidia):
    line = refusal(nvidia.variables | {"STANDIN_FAIL": "cuInit:100"}, Backend.CUDA)
    assert re.match("no NVIDIA GPU.*CUDA_ERROR_NO_DEVICE.*nvidia-smi", line)


def test_a_jetson_that_keeps_its_gpu_from_the_login_names_both_groups(nvidia):
    assert re.search(
        "video.*render", refusal(nvidia.variables | {"STANDIN_FAIL": "cuInit:801"}, Backend.CUDA)
    )


def test_mesa_is_asked_to_show_its_mali_unless_the_user_has_chosen(mali):
    mesa = mali.variables | {"STANDIN_MESA": "1"}
    assert probed(mesa).gpu.name == "Mali-LODX r0p0"
    assert refusal(mesa | {"RUSTICL_ENABLE": "llvmpipe"}).startswith("no OpenCL GPU")


def test_an_index_out_of_range_gives_the_range(mali, nvidia):
    assert refusal(mali.variables, index=1) == "no OpenCL GPU with index 1 (found 1). Set index to at most 0."
    assert refusal(nvidia.variables, Backend.CUDA, index=2).endswith("(found 2). Set index to at most 1.")


@pytest.mark.parametrize(
    ("name", "is_mali"),
    [("Mali-G52 r1p0", True), ("Mali-T628", True), ("Immortalis-G720", True), ("Normalizer 9000", False)],
)
def test_mali_is_recognised_by_name(mali, name, is_mali):
    described = describe(Backend.OPENCL, mali.variables).stdout.replace("Mali-LODX r0p0", name)
    target = gpu_platform(Device("board", backend=Backend.OPENCL), described, HOST).target
    assert (target.get("device") == "mali") is is_mali


def test_a_description_cut_short_is_the_devices_fault(mali):
    described = describe(Backend.OPENCL, mali.variables).stdout
    with pytest.raises(Unreachable, match="description of the GPU is incomplete"):
        gpu_platform(Device("board", backend=Backend.OPENCL), described[: len(described) // 2], HOST)


def test_clients_use_the_inventorys_index_only_without_the_plug_in():
    gpu = {"backend": Backend.CUDA, "index": 3}
    assert device_index(Device("ours", **gpu)) == 0
    assert device_index(Device("own-build", runtime_dir="/opt/tvm", **gpu)) == 3
    assert device_index(Device("theirs", RpcServer("127.0.0.1", 9), **gpu)) == 3


def test_nvidia_gpus_are_counted_as_nvidia_smi_counts_them():
    assert environment(Device("server", backend=Backend.CUDA))["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"
