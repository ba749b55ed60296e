"""The OpenCL plug-in on a real driver, PoCL."""

import numpy as np
import pytest
import tvm

from farm.core.lab.device import Backend, Device
from farm.core.lab.platform import Platform
from farm.devices.gpu import gpu_platform
from tests.gpu import kernels, modules
from tests.gpu.sessions import describe, exported, need_pocl, pocl_session, session


@pytest.fixture(scope="module")
def pocl():
    """Shared, so each test also shows that the errors before it did no harm."""
    with pocl_session() as opened:
        yield opened


def test_the_plug_in_and_the_describer_report_the_same_device(pocl):
    described = describe(Backend.OPENCL, need_pocl() | {"FARM_ALLOW_CPU_OPENCL": "1"})
    gpu = gpu_platform(Device("d", backend=Backend.OPENCL), described.stdout, Platform({}, "x86_64")).gpu
    assert gpu.is_cpu
    assert pocl.device.exist
    assert pocl.device.device_name.strip() == gpu.name
    assert pocl.device.max_threads_per_block == gpu.max_threads_per_block
    assert pocl.device.max_shared_memory_per_block == gpu.max_shared_memory_bytes


def test_only_device_zero_exists(pocl):
    assert not pocl.remote.cl(1).exist
    with pytest.raises(Exception, match="the inventory's GPU is device 0"):
        tvm.runtime.empty((4,), "float32", pocl.remote.cl(1))


@pytest.mark.parametrize("size", [0, 1, 300_001])
def test_tensors_survive_the_trip_and_a_copy_on_the_device(pocl, size):
    values = np.random.default_rng(0).integers(0, 255, size, dtype="uint8")
    copy = pocl.empty(size, dtype="uint8")
    pocl.tensor(values).copyto(copy)
    np.testing.assert_array_equal(copy.numpy(), values)


def test_scalars_are_narrowed_and_axes_keep_their_places(pocl, tmp_path):
    out = pocl.empty(2, 3, 4, 5, dtype="float64")
    pocl.load(exported(kernels.scalars_and_axes, "opencl", tmp_path))["main"](out, -7, 2**40, 0.25, 2.0**-9)
    np.testing.assert_array_equal(out.numpy().ravel(), np.arange(120) - 7 + 2**40 + 0.25 + 2.0**-9)


def test_a_pooled_workspace_carries_each_calls_own_values(pocl, tmp_path):
    function, out = (
        pocl.load(exported(kernels.through_workspace(4096), "opencl", tmp_path))["main"],
        pocl.empty(32),
    )
    for scale in (1, 3):
        values = scale * np.arange(32, dtype="float32")
        function(pocl.tensor(values), out)
        np.testing.assert_array_equal(out.numpy(), 2 * (values + values[::-1]))


def test_a_kernel_outlives_its_modules_handle(pocl, tmp_path):
    library = pocl.load(exported(kernels.increment(8), "opencl", tmp_path))
    function, out = library["main"], pocl.empty(2, 8)
    del library
    function(pocl.tensor(np.ones((2, 8), "float32")), out)
    np.testing.assert_array_equal(out.numpy(), np.full((2, 8), 2))


def test_a_compile_error_names_the_kernel_and_carries_the_build_log(pocl):
    code = "// Function: work\n__kernel void work() { no_such_thing = 1; }"
    with pytest.raises(Exception, match=r"(?s)kernel work: .*CL_BUILD_PROGRAM_FAILURE.*no_such_thing"):
        pocl.load_bytes(modules.module(modules.kernel(), code=code))["work"](1, 1)


def test_a_kernel_gets_its_own_source_when_another_name_starts_alike(pocl):
    code = "// Function: work_1\n#error the wrong one\n// Function: work\n__kernel void work() {}\n"
    loaded = pocl.load_bytes(modules.module(modules.kernel("work_1"), modules.kernel("work"), code=code))
    loaded["work"](1, 1)
    with pytest.raises(Exception, match="the wrong one"):
        loaded["work_1"](1, 1)
    with pytest.raises(AttributeError):
        loaded["wor"]


def test_too_large_a_work_group_is_refused_with_both_sizes(pocl):
    most = pocl.device.max_threads_per_block
    with pytest.raises(Exception, match=f"work groups of {most + 1} threads, but .* allows {most}"):
        pocl.load_bytes(modules.module(modules.kernel()))["work"](1, most + 1)


def test_too_large_a_tensor_is_out_of_memory_with_both_sizes(pocl):
    with pytest.raises(Exception, match=rf"out of memory: .* {2**44} bytes .* at most \d+ bytes"):
        pocl.empty(2**42)


def test_too_large_a_workspace_is_raised_through_the_generated_code(pocl, tmp_path):
    function = pocl.load(exported(kernels.huge_workspace(), "opencl", tmp_path))["main"]
    with pytest.raises(Exception, match=f"out of memory: .* {2**38} bytes"):
        function(pocl.empty(32), pocl.empty(32))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ((1, 1), "takes 1 arguments and 2 launch sizes, but was given 2 values"),
        ((0.5, 1, 1), "argument 0 has the wrong type"),
        ((1, -1, 1), "launch size 0 must be an integer"),
        ((1, 1, 2**31), "launch size 1 must be an integer"),
    ],
)
def test_a_wrong_call_is_refused(pocl, values, message):
    with pytest.raises(Exception, match=message):
        pocl.load_bytes(modules.module(modules.kernel(arguments=[modules.INT32])))["work"](*values)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (modules.module(modules.kernel())[:-1], "damaged"),
        (modules.module(modules.kernel(extents=["clusterCtaIdx.x"])), "needs clusterCtaIdx.x.*runtime_dir"),
        (modules.module(modules.kernel(extras=[1])), "needs tensor maps"),
        (modules.module(modules.kernel(arguments=[modules.FLOAT16])), "a scalar that cannot be passed"),
        (modules.module(modules.kernel(), code=""), "holds no source for it"),
        (modules.module(modules.kernel(), code_format="spirv"), "only OpenCL source"),
    ],
    ids=["cut short", "clusters", "tensor maps", "half scalar", "no source", "binary"],
)
def test_a_module_that_cannot_run_says_why(pocl, content, message):
    with pytest.raises(Exception, match=message):
        pocl.load_bytes(content)["work"](1, 1)


def test_a_cpu_is_refused_unless_allowed():
    with session(Backend.OPENCL, need_pocl()) as opened:
        assert not opened.device.exist
        with pytest.raises(Exception, match=r'no OpenCL GPU \(found only ".+", a CPU\).*allow_cpu_opencl'):
            opened.empty(4)
