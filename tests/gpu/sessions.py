"""A plug-in in a process of its own, reached over TVM RPC, so that an abort fails one test only."""

import contextlib
import ctypes.util
import os
import platform
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import tvm
from tvm import relax, rpc

from farm.compiler.gpu.export import export_library
from farm.compiler.targets import resolve
from farm.core.lab.device import Backend
from farm.core.runs.artifact import LIBRARY, TENSOR_INDEX, BuildRequest
from farm.core.runs.variant import Variant
from farm.core.runs.workload import PythonKernel, Schedule, UserFunction, Workload
from farm.engines.build import build
from farm.measure.verify import saved_arrays, verify
from farm.toolchain import plugins, wheels
from tests.support.programs import lacking, need

ARCH = platform.machine()
MALI = {"kind": "opencl", "device": "mali"}


class Session:
    def __init__(self, remote, backend, index=0):
        self.remote = remote
        self.backend = backend
        self.device = remote.device(str(backend), index)
        self._libraries = {}  # A library remembers the kernels of its first load.

    def load(self, library):
        return self.remote.get_function("ffi.ModuleLoadFromFile")(str(library))

    def load_bytes(self, content):
        return self.remote.get_function(f"ffi.Module.load_from_bytes.{self.backend}")(bytearray(content))

    def tensor(self, array):
        return tvm.runtime.tensor(array, self.device)

    def empty(self, *shape, dtype="float32"):
        return tvm.runtime.empty(shape, dtype, self.device)

    def run(self, artifact, inputs=None):
        """The outputs of one call, by default on the artifact's own inputs."""
        if artifact.folder not in self._libraries:
            self._libraries[artifact.folder] = self.load(artifact.folder / LIBRARY)
        function, library = self.remote.get_function, self._libraries[artifact.folder]
        function("vm.builtin.tensor_cache.clear")()
        if (artifact.folder / TENSOR_INDEX).exists():
            kind = tvm.device(str(self.backend)).dlpack_device_type()
            function("vm.builtin.tensor_cache.load")(str(artifact.folder), kind, self.device.index)
        args = [
            self.tensor(np.full(arg.shape, 7, arg.dtype))
            if index in artifact.outputs
            else function("vm.builtin.tensor_cache.get")(f"in_{index}")
            for index, arg in enumerate(artifact.args)
        ]
        if inputs is not None:
            args = list(map(self.tensor, inputs))
        if artifact.kind == "function":
            library[artifact.entry](*args)
            return [args[index].numpy() for index in sorted(artifact.outputs + artifact.updated)]
        machine = relax.VirtualMachine(library, self.device)
        if artifact.weights:
            weights = function("vm.builtin.param_module_from_cache")("p", artifact.weights)
            machine.module["set_input_with_param_module"](artifact.entry, *args, weights)
        else:
            machine.set_input(artifact.entry, *args)
        machine.invoke_stateful(artifact.entry)
        outputs = machine.get_outputs(artifact.entry)
        return [tensor.numpy() for tensor in (outputs if isinstance(outputs, tuple) else [outputs])]

    def verify(self, artifact):
        verify(self.run(artifact), saved_arrays(artifact), artifact.reference)


@contextlib.contextmanager
def session(backend, variables, runtime=None):
    """`runtime` is a library to load instead of the farm's plug-in."""
    libraries = [*wheels.runtime_libraries(ARCH), runtime or plugins.plugin(backend, ARCH)]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        script, port = Path(__file__).with_name("rpc_server.py"), listener.getsockname()[1]
        command = [sys.executable, "-S", script, str(listener.fileno()), *libraries]
        server = subprocess.Popen(command, env=os.environ | variables, pass_fds=[listener.fileno()])
    try:
        remote = rpc.connect("127.0.0.1", port)
        yield Session(remote, backend)
        assert server.poll() is None, "the plug-in ended its process"
        remote.get_function("CloseRPCConnection")()
    finally:
        server.kill()
        server.wait()


def need_pocl():
    """The variables that make PoCL the only OpenCL platform, even on a machine with a GPU."""
    vendor = need("/etc/OpenCL/vendors/pocl.icd", "pocl-opencl-icd")
    if not ctypes.util.find_library("OpenCL"):  # PoCL's package does not depend on a loader.
        lacking("libOpenCL.so.1 is missing: apt-get install ocl-icd-libopencl1")
    return {"OCL_ICD_VENDORS": vendor, "FARM_GPU_LIBRARY": "libOpenCL.so.1"}


def pocl_session(**variables):
    return session(Backend.OPENCL, need_pocl() | {"FARM_ALLOW_CPU_OPENCL": "1"} | variables)


def built(definition, target, schedule="default"):
    return build(
        BuildRequest(Workload("test", definition), Variant(Schedule(schedule)), resolve(target, None))
    )


def compiled(func, target):
    # Without this, TVM compiles CUDA by itself on a machine that has a driver.
    os.environ["TVM_COMPILE_FORCE_FALLBACK"] = "1"
    return tvm.tirx.build(func, tvm.target.Target(dict(resolve(target, None).target)))


def exported(func, target, folder):
    """A library of a function that is already bound to threads."""
    library = folder / "library.so"
    export_library(compiled(func, target), library, resolve(target, None))
    return library


def describe(backend, variables):
    program = plugins.describer(backend, ARCH)
    return subprocess.run([program], env=os.environ | variables, capture_output=True, text=True, timeout=60)


def from_python(name):
    """A workload of one of the functions in kernels.py."""
    return PythonKernel(UserFunction(Path(__file__).with_name("kernels.py"), name))
