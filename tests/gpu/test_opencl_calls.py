"""What the OpenCL plug-in asks of a driver, and what it makes of each failure. The driver is a stand-in."""

import numpy as np
import pytest

from farm.core.lab.device import Backend
from tests.gpu import kernels, modules
from tests.gpu.sessions import exported, session

MIB = 2**20


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """Two kernels with 2 MiB of workspace."""
    return exported(kernels.through_workspace(MIB // 2), "opencl", tmp_path_factory.mktemp("library"))


def use_every_call(opened, library):
    values, out = opened.tensor(np.zeros(32, "float32")), opened.empty(32)
    values.copyto(out)
    opened.load(library)["main"](values, out)
    opened.device.sync()
    out.numpy()


def test_the_driver_is_untouched_until_it_is_needed(mali, library):
    with session(Backend.OPENCL, mali.variables) as opened:
        opened.load(library)
        assert mali.calls() == []
        assert opened.device.device_name == "Mali-LODX r0p0"


@pytest.mark.parametrize(
    "function",
    [
        "clGetDeviceInfo",
        "clCreateContext",
        "clCreateCommandQueue",
        "clCreateBuffer",
        "clEnqueueWriteBuffer",
        "clEnqueueCopyBuffer",
        "clCreateProgramWithSource",
        "clBuildProgram",
        "clCreateKernel",
        "clGetKernelWorkGroupInfo",
        "clSetKernelArg",
        "clEnqueueNDRangeKernel",
        "clFinish",
        "clEnqueueReadBuffer",
    ],
)
def test_each_failure_is_named_and_none_aborts(mali, library, function):
    with session(Backend.OPENCL, mali.variables | {"STANDIN_FAIL": f"{function}:-5"}) as opened:
        with pytest.raises(Exception, match=rf"{function} failed with CL_OUT_OF_RESOURCES \(-5\)"):
            use_every_call(opened, library)
        assert opened.remote.cpu().exist


@pytest.mark.parametrize("function", ["clCreateBuffer", "clEnqueueWriteBuffer", "clEnqueueNDRangeKernel"])
def test_a_driver_may_run_out_of_memory_early_or_late(mali, library, function):
    variables = mali.variables | {"STANDIN_FAIL": f"{function}:-4", "STANDIN_MEMORY": "9000000"}
    message = r"out of memory: .*\d+ bytes.* has 9000000 bytes"
    with session(Backend.OPENCL, variables) as opened, pytest.raises(Exception, match=message):
        use_every_call(opened, library)


def test_buffers_that_fit_singly_but_not_together_are_refused_until_one_is_freed(mali):
    with session(Backend.OPENCL, mali.variables | {"STANDIN_MEMORY": str(10 * MIB)}) as opened:
        held = [opened.empty(MIB), opened.empty(MIB)]
        with pytest.raises(
            Exception, match=f"out of memory: {4 * MIB} bytes .* {10 * MIB} bytes, {8 * MIB} of"
        ):
            opened.empty(MIB)
        held.pop()
        assert opened.empty(MIB).shape == (MIB,)


def test_workspaces_and_programs_are_made_once(mali, library):
    with session(Backend.OPENCL, mali.variables) as opened:
        function, tensors = opened.load(library)["main"], [opened.empty(32), opened.empty(32)]
        for _ in range(5):
            function(*tensors)
        assert len(mali.calls("clEnqueueNDRangeKernel")) == 10
        assert len(mali.calls("clCreateBuffer")) == 3
        assert len(mali.calls("clBuildProgram")) == 2


def test_the_pool_gives_way_to_a_tensor(mali, library):
    with session(Backend.OPENCL, mali.variables | {"STANDIN_MEMORY": str(9 * MIB)}) as opened:
        tensors = [opened.empty(32), opened.empty(32)]
        opened.load(library)["main"](*tensors)
        tensors += [opened.empty(MIB), opened.empty(MIB)]
        assert len(mali.calls("clReleaseMemObject")) == 1


def test_a_dropped_module_releases_its_kernels(mali):
    with session(Backend.OPENCL, mali.variables) as opened:
        opened.load_bytes(modules.module(modules.kernel()))["work"](1, 1)
        opened.device.sync()
        assert len(mali.calls("clReleaseKernel")) == len(mali.calls("clReleaseProgram")) == 1


def test_a_kernels_own_work_group_limit_is_explained(mali):
    message = "have 256 threads, but the driver allows this kernel 128; lower the target's"
    with session(Backend.OPENCL, mali.variables) as opened, pytest.raises(Exception, match=message):
        opened.load_bytes(modules.module(modules.kernel()))["work"](1, 256)


def test_the_queue_is_bounded_however_many_launches_a_client_asks_for(mali):
    with session(Backend.OPENCL, mali.variables) as opened:
        loaded = opened.load_bytes(modules.module(modules.kernel()))
        loaded.time_evaluator("work", opened.device, number=10_000)(1, 1)
    batches = "\n".join(mali.calls()).split("clFinish")
    launches = [batch.count("clEnqueueNDRangeKernel") for batch in batches]
    assert sum(launches) == 10_001
    assert max(launches) <= 4096


def launch(variables, times=1):
    with session(Backend.OPENCL, variables) as opened:
        work = opened.load_bytes(modules.module(modules.kernel()))["work"]
        for _ in range(times):
            work(1, 1)
        opened.device.sync()


def test_the_gpu_is_set_to_work_while_a_model_is_still_being_queued(mali):
    launch(mali.variables, 40)
    steps = "".join("f" if call == "clFlush" else "k" for call in mali.calls(("clFlush", "clEnqueueND")))
    assert [len(run) for run in steps.split("f")] == [1, 16, 16, 7]
    assert len(mali.calls("clReleaseEvent")) == 40


def test_a_kernel_that_the_driver_killed_is_an_error_that_names_the_watchdog(mali):
    with pytest.raises(Exception, match=r"CL_OUT_OF_RESOURCES.*the driver stopped it.*watchdog"):
        launch(mali.variables | {"STANDIN_KILLED": "-5"})


def test_a_program_is_compiled_once_for_all_processes_of_one_driver(mali, tmp_path):
    variables = mali.variables | {"FARM_GPU_CACHE": str(tmp_path / "kernels")}

    def compiles(**changes):
        before = len(mali.calls("clCreateProgramWithSource"))
        launch(variables | changes)
        return len(mali.calls("clCreateProgramWithSource")) - before

    assert [compiles(), compiles()] == [1, 0]
    assert mali.calls("binary") == ["binary machine code"]
    (file,) = (tmp_path / "kernels").iterdir()
    file.write_bytes(file.read_bytes()[:-1] + b"!")
    assert [compiles(), compiles(), compiles(STANDIN_DRIVER="3.0")] == [1, 0, 1]
    assert compiles(STANDIN_FAIL="clCreateProgramWithBinary:-42") == 1
