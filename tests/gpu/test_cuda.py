"""The CUDA plug-in against a recording stand-in for the driver, with real cubins. No kernel runs."""

import os
import struct
import subprocess
import sys
import textwrap

import numpy as np
import pytest

from farm.core.lab.device import Backend
from farm.toolchain import plugins, wheels
from tests.gpu import kernels, modules
from tests.gpu.sessions import ARCH, built, exported, from_python, session

ORIN = {"kind": "cuda", "arch": "sm_87"}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return exported(kernels.scalars_and_axes, ORIN, tmp_path_factory.mktemp("library"))


@pytest.fixture(scope="module")
def staging_64_kib(tmp_path_factory):
    return exported(kernels.reverse_rows("shared.dyn", 16384), ORIN, tmp_path_factory.mktemp("staging"))


def use_every_call(opened, library):
    values = opened.tensor(np.zeros((2, 3, 4, 5)))
    out = opened.empty(2, 3, 4, 5, dtype="float64")
    values.copyto(out)
    opened.load(library)["main"](out, -7, 2**40, 0.25, 0.1)
    opened.device.sync()
    out.numpy()


def test_the_inventorys_gpu_is_device_zero_and_is_opened_on_first_use(nvidia, library):
    with session(Backend.CUDA, nvidia.variables | {"FARM_GPU_INDEX": "1"}) as opened:
        opened.load(library)
        assert nvidia.calls() == []
        assert (opened.device.device_name, opened.device.compute_version) == ("Stand-in 1", "9.0")
        assert nvidia.calls("context") == ["context 1"]


def test_a_launch_has_the_sizes_and_the_bytes_that_the_cubin_expects(nvidia, library):
    with session(Backend.CUDA, nvidia.variables) as opened:
        use_every_call(opened, library)
    (launch,) = nvidia.calls("launch")
    scalars = [struct.pack(*value).hex() for value in [("<i", -7), ("<q", 2**40), ("<f", 0.25), ("<d", 0.1)]]
    assert launch.split()[1:5] == ["main_kernel", "3x1x2", "5x4x1", "0"]
    assert sorted(launch.split()[5:]) == sorted(["buffer1", *scalars])


def test_copies_reach_their_places(nvidia):
    values = np.arange(1000, dtype="int32")
    with session(Backend.CUDA, nvidia.variables) as opened:
        copy = opened.empty(1000, dtype="int32")
        opened.tensor(values).copyto(copy)
        np.testing.assert_array_equal(copy.numpy(), values)
        assert opened.empty(0).numpy().size == 0


def test_dynamic_shared_memory_beyond_48_kib_is_asked_for(nvidia, staging_64_kib):
    with session(Backend.CUDA, nvidia.variables) as opened:
        opened.load(staging_64_kib)["main"](opened.empty(2, 16384), opened.empty(2, 16384))
    assert nvidia.calls("launch") == ["launch main_kernel 2x1x1 32x1x1 65536 buffer0 buffer1"]


def test_refused_shared_memory_is_explained(nvidia, staging_64_kib):
    variables = nvidia.variables | {"STANDIN_FAIL": "cuFuncSetAttribute:1"}
    with session(Backend.CUDA, variables) as opened, pytest.raises(Exception, match="refuses it 65536 bytes"):
        opened.load(staging_64_kib)["main"](opened.empty(2, 16384), opened.empty(2, 16384))


def test_a_timing_waits_for_the_gpu_on_both_sides_and_not_between(nvidia, library):
    with session(Backend.CUDA, nvidia.variables) as opened:
        timer = opened.load(library).time_evaluator("main", opened.device, number=3)
        timer(opened.empty(2, 3, 4, 5, dtype="float64"), 0, 0, 0.0, 0.0)
        steps = [call.split()[0] for call in nvidia.calls(("launch", "wait"))]
    assert steps[-5:] == ["wait", "launch", "launch", "launch", "wait"]
    assert nvidia.calls("load") == ["load"]


def test_every_thread_gets_the_context(nvidia):
    script = f"""
        import concurrent.futures, ctypes, tvm
        ctypes.CDLL({str(plugins.plugin(Backend.CUDA, ARCH))!r})
        first = tvm.runtime.empty((4,), "float32", tvm.cuda(0))
        with concurrent.futures.ThreadPoolExecutor() as other:
            other.submit(first.numpy).result()
    """
    variables = os.environ | nvidia.variables | {"TVM_USE_RUNTIME_LIB": "1"}
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], env=variables, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert nvidia.calls("context") == ["context 0"]


@pytest.mark.parametrize(
    "function",
    [
        "cuInit",
        "cuDeviceGetAttribute",
        "cuDevicePrimaryCtxRetain",
        "cuCtxSetCurrent",
        "cuMemAlloc_v2",
        "cuMemcpyHtoD_v2",
        "cuMemcpyDtoD_v2",
        "cuModuleLoadData",
        "cuModuleGetFunction",
        "cuLaunchKernel",
        "cuCtxSynchronize",
        "cuMemcpyDtoH_v2",
    ],
)
def test_each_failure_is_named_and_none_aborts(nvidia, library, function):
    with session(Backend.CUDA, nvidia.variables | {"STANDIN_FAIL": f"{function}:700"}) as opened:
        with pytest.raises(Exception, match=f"{function} failed with CUDA_ERROR_ILLEGAL_ADDRESS"):
            use_every_call(opened, library)
        assert opened.remote.cpu().exist


def test_the_drivers_lack_of_memory_comes_with_both_sizes(nvidia):
    variables = nvidia.variables | {"STANDIN_FAIL": "cuMemAlloc_v2:2", "STANDIN_MEMORY": "9000"}
    message = "out of memory: 4000 bytes were asked of Stand-in 0, which has 9000 bytes"
    with session(Backend.CUDA, variables) as opened, pytest.raises(Exception, match=message):
        opened.empty(1000)


def test_cuda_source_is_refused_with_the_fix(nvidia):
    content = modules.module(modules.kernel(), code="__global__ void work() {}", code_format="cuda")
    with session(Backend.CUDA, nvidia.variables) as opened, pytest.raises(Exception, match="embeds a cubin"):
        opened.load_bytes(content)["work"](1, 1)


def test_tvms_own_runtime_makes_the_same_launches(nvidia, library, staging_64_kib):
    network = built(from_python("small_network"), ORIN)

    def launches(runtime):
        before = len(nvidia.calls("launch"))
        with session(Backend.CUDA, nvidia.variables, runtime) as opened:
            use_every_call(opened, library)
            opened.load(staging_64_kib)["main"](opened.empty(2, 16384), opened.empty(2, 16384))
            opened.run(network)
        return nvidia.calls("launch")[before:]

    ours = launches(None)
    assert len(ours) >= 2 + len(network.kernels)
    assert ours == launches(wheels.package_folder("tvm") / "lib/libtvm_runtime_cuda.so")


@pytest.mark.parametrize("upset", [None, "copy", "release", "driver"])
def test_a_recorded_call_is_replayed_unless_that_could_go_wrong(nvidia, library, upset):
    variables = {"STANDIN_FAIL": "cuGraphInstantiateWithFlags:2"} if upset == "driver" else {}
    with session(Backend.CUDA, nvidia.variables | variables) as opened:
        begin, end, replay = (
            opened.remote.get_function(f"farm.{name}.cuda")
            for name in ("begin_recording", "end_recording", "replay")
        )
        main, out = opened.load(library)["main"], opened.empty(2, 3, 4, 5, dtype="float64")
        begin()
        main(out, 0, 0, 0.0, 0.0)
        if upset == "copy":
            out.numpy()
        elif upset == "release":
            del out
        assert bool(end()) is (upset is None)
        # Either way, the recorded call's work is done once.
        assert len(nvidia.calls(("launch", "graph"))) == 1
        if upset:
            with pytest.raises(Exception, match="no recorded call"):
                replay()
