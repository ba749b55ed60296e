"""An artifact loaded on a device, over TVM RPC."""

from __future__ import annotations

import contextlib
import functools
import re
import secrets
import statistics
import struct
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import rpc
from tvm.runtime.vm import VirtualMachine

from farm.core.artifact import KERNELS, LIBRARY, TENSOR_INDEX, Artifact
from farm.core.bundle import file_sha256
from farm.core.device import Backend
from farm.core.errors import ArtifactLost, Unsupported, WrongResult
from farm.core.parsing import despite_other_threads
from farm.core.result import Accuracy
from farm.core.workload import Tensor
from farm.measure.accuracy import measured
from farm.measure.arguments import Arguments
from farm.measure.footprint import FootprintMeter
from farm.measure.tasks import Place
from farm.measure.verify import Array, saved_arrays, verify

_REPLAY = "farm.replay.cuda"
_BEFORE_SAMPLE = "farm.before_sample"
_PAGE_BYTES = 4096
_ROOM_FOR_A_CALL = 1.5
_ROOM_FOR_MORE_CALLS = 5


def close(remote: Any) -> None:
    """End a session now, instead of when its last remote object happens to be collected."""
    with contextlib.suppress(Exception):
        remote.get_function("CloseRPCConnection")()


@contextlib.contextmanager
def loaded(
    place: Place, artifact: Artifact, library: str = LIBRARY, threads: int | None = None
) -> Iterator[Loaded]:
    remote = rpc.connect(place.host, place.port, place.ticket, session_timeout=place.seconds)
    program = None
    try:
        program = Loaded(remote, place, artifact, library, threads)
        yield program
    finally:
        close(remote)
        if program:
            # Its parts refer back to it, and until a collection would keep one of TVM's 32 sessions.
            vars(program).clear()


class Loaded:
    def __init__(
        self,
        remote: Any,
        place: Place,
        artifact: Artifact,
        library: str = LIBRARY,
        threads: int | None = None,
    ) -> None:
        self.artifact = artifact
        self.deadline = time.monotonic() + place.seconds
        self.bytes_uploaded = 0
        self.core: int | None = None
        self.replays = False
        self.restores = False
        """Whether the arguments that are changed in place get their values back before each timed call."""
        self._remote = remote
        self._library_file = artifact.folder / library
        self._first_outputs: list[Any] = []
        self._outputs: list[Array] = []
        # Freeing a remote object waits for the device while holding the GIL, which stalls every other
        # lease of this process. Once the session is closed, it is free.
        self._kept: dict[object, Any] = {}
        self._device = remote.device(str(place.backend), place.index)
        self._has_agent = place.folder is not None
        self._on_cpu = place.backend is Backend.CPU
        self._backend = place.backend
        self._place = (self._device.dlpack_device_type() % rpc.base.RPC_SESS_MASK, place.index)
        self._confined = threads is not None
        self.engine_version = ""
        self.meter = FootprintMeter(artifact, place.backend, self._global, self._has_agent)
        folder = self._folder = place.folder or self._upload()
        if threads:
            self._global("farm.use_threads")(threads)
        self._vary_placement()
        with self.meter.loading():
            self._library = remote.load_module(f"{folder}/{library}")
            self._load_tensors()
        self.arguments = Arguments(
            artifact, self._device, self._global, self._load_tensors, self._has_agent, self._on_cpu
        )
        self._module, self._function, self._passed = self._library, artifact.entry, self.arguments.tensors
        with self.meter.loading(new_peak=True):
            if artifact.runtime:
                self._open_engine(artifact.runtime.engine, place.runtime_folder or self._folder)
            if artifact.kind == "model":
                self._vm = VirtualMachine(self._library, self._device)
                self._set_inputs()
                self._module, self._function = self._vm.module, "invoke_stateful"
                self._passed = [artifact.entry]

    def first_call(self) -> float:
        """How long it took."""
        seconds = self._call()
        if self.artifact.runtime and self.deadline - time.monotonic() > _ROOM_FOR_MORE_CALLS * seconds:
            self._call()  # A runtime may plan its memory from the first call, and take it in the second.
        self.meter.note_first_call(seconds)
        return seconds

    def call_again(self) -> float:
        """Return about how long a call takes once the first is over."""
        return self._call() if self._has_agent else min(self.time(1, 1))

    def verify(self) -> float | None:
        """Check the last call: what it gave, and what else it wrote. None where there is no reference."""
        self.arguments.check()
        return self._verify(self._output_tensors()) if self.artifact.reference else None

    def keep_first_outputs(self) -> None:
        """Put a CPU's aside on the device, since fetching them now would change the heap that is timed."""
        self.arguments.check()
        if self.artifact.reference:
            place = self._device if self._on_cpu else tvm.cpu()
            self._first_outputs = [tensor.copyto(place) for tensor in self._output_tensors()]

    def verify_first_outputs(self) -> float | None:
        return self._verify(self._first_outputs) if self.artifact.reference else None

    def accuracy(self) -> Accuracy | None:
        """Over the samples, or else of the outputs that were verified last."""
        reference = self.artifact.reference
        if reference is None or not self._outputs:
            return None
        return measured(reference, self._outputs, self._expected, self._on_samples, self._saved)

    def retire_outputs(self) -> None:
        """A model allocates its outputs. While these are held, no later call finds them ready in its own."""
        if self.artifact.kind == "model":
            self._kept[object()] = self._output_tensors()

    @property
    def on_gpu(self) -> bool:
        return not self._on_cpu

    @property
    def may_keep_state(self) -> bool:
        """Whether it may be a user's code. What the farm or an engine makes never skips its work."""
        reference = self.artifact.reference
        return not (self.artifact.runtime or (reference and (reference.is_network or reference.is_operator)))

    def restore_each_call(self) -> None:
        """From here on, a kernel that works in place is timed on its inputs, and not on its own results."""
        if self._has_agent and self.artifact.updated:
            self.arguments.restore_each_call()
            self.restores = True

    def stop_restoring(self) -> None:
        self.stop_copying()
        self.restores = False

    def stop_copying(self) -> None:
        """Have the agent copy nothing more around a call."""
        if self._has_agent:
            self._global("farm.stop_copying")()

    def call_on(self, fresh: bool) -> float:
        """Time one call on new inputs and fresh outputs, or else on what a timed call finds."""
        if self.artifact.kind == "model":
            # Its calls take turns at two places for their outputs, and both have to be prepared.
            if fresh:
                self._scramble_outputs()
            self._call()
            if fresh:
                self._scramble_outputs()
        self.arguments.prepare(fresh, self.restores)
        if fresh:
            self._set_inputs()
        return self._call()

    def call_afresh(self, new_copy: bool = False) -> None:
        """Call a function on fresh outputs, or with `new_copy` a copy of it that has never been called."""
        module = self._library
        if new_copy:
            name = f"{secrets.token_hex(8)}.so"  # Under a name that is loaded already, it would be the old.
            self._remote.upload(str(self._library_file), name)
            module = self._kept[object()] = self._remote.load_module(name)
        self.arguments.reset()
        function = self._kept[object()] = module[self._function]
        function(*self._passed)
        self._device.sync()

    def record(self) -> None:
        """Time a model as one CUDA graph from here on, if its launches do not depend on its data."""
        if not (self._has_agent and self._backend is Backend.CUDA and self.artifact.kind == "model"):
            return
        try:
            begin = self._global("farm.begin_recording.cuda")
        except AttributeError:  # The device has a TVM build of its own.
            return
        begin()
        self._kept["recorded"] = self._module[self._function]
        self._kept["recorded"](*self._passed)
        self.replays = bool(self._global("farm.end_recording.cuda")())

    def verify_after_timing(self, call_seconds: float) -> float | None:
        """A function's outputs still hold an earlier call's answer, so it is called once more, afresh."""
        try:
            if self.artifact.reference and (self.artifact.outputs or self.artifact.updated):
                self.arguments.check()
                if self.deadline - time.monotonic() > _ROOM_FOR_A_CALL * call_seconds:
                    self.arguments.reset()
                    self._set_inputs()
                    self._call()
                elif self.artifact.updated:  # The timed calls have piled up in it.
                    return None
            return self.verify()
        except WrongResult as error:
            raise WrongResult(f"after the timed calls, {error}") from None

    def time(self, calls: int, samples: int, flush_bytes: int = 0) -> tuple[float, ...]:
        """By the device's clock, after one more call to warm up, synchronising after each sample."""
        if self.restores and calls > 1:  # Restoring has to stay outside the clock.
            each = self.time(1, calls * samples, flush_bytes)
            return tuple(statistics.fmean(each[at : at + calls]) for at in range(0, len(each), calls))
        before = _BEFORE_SAMPLE if self._has_agent else ""
        if self.replays:
            # Without a module, TVM's timer takes a global function. Its Python wrapper cannot ask for that.
            rest = (calls, samples, 0, 100, 0, 1, flush_bytes, before)
            timer = self._global("runtime.RPCTimeEvaluator")(None, _REPLAY, *self._place, *rest)
            self._kept[object()] = timer
            return struct.unpack(f"{samples}d", timer())
        timer = self._kept[object()] = self._module.time_evaluator(
            self._function, self._device, calls, samples, cache_flush_bytes=flush_bytes, f_preproc=before
        )
        return tuple(timer(*self._passed).results)

    def time_on_host(self, calls: int, period_seconds: float = 0.0) -> tuple[Sequence[float], int]:
        """Each call's time as an application sees it, and how many ran into the next period."""
        self._global(_BEFORE_SAMPLE)()
        if self.replays:
            return self._host_timer(None, _REPLAY, period_seconds, calls, [])
        return self._host_timer(self._module, self._function, period_seconds, calls, self._passed)

    def copy_each_call(self) -> None:
        """From here on, `time_on_host` sends the inputs to the GPU and fetches the outputs."""
        outputs = self._kept[object()] = self._output_tensors()
        inputs = [each for n, each in enumerate(self.arguments.tensors) if n not in self.artifact.outputs]
        for tensors, is_input in ((inputs, True), (outputs, False)):
            for tensor in tensors:
                self._global("farm.copy_each_call")(tensor, is_input)

    def time_kernel(self, name: str, args: Sequence[Tensor], calls: int, samples: int) -> tuple[float, ...]:
        if self.artifact.kind == "model" and KERNELS not in self._kept:
            self._kept[KERNELS] = self._remote.load_module(f"{self._folder}/{KERNELS}")
        timer = self._kept.get(KERNELS, self._library).time_evaluator(
            name, self._device, number=calls, repeat=samples
        )
        return tuple(timer(*map(self._plausible, args)).results)

    @property
    def can_time_inside(self) -> bool:
        """A GPU's kernels only get queued there, and a stock server has no stopwatch."""
        return self._has_agent and self._on_cpu and self.artifact.kind == "model"

    def time_inside(self, calls: int) -> tuple[float, dict[str, float]]:
        """The mean time of the whole model, and of each function in those same calls."""
        self._vm.module["set_instrument"]("farm.make_stopwatch")
        (whole,) = self.time(calls, 1)
        lines = (line.split(" ", 1) for line in str(self._global("farm.stopwatch_totals")()).splitlines())
        return whole, {name: float(seconds) / (calls + 1) for seconds, name in lines}  # With the warm-up.

    def pin_threads(self, before_any_call: bool = False) -> None:
        """Not for a GPU: the launching threads of a machine's GPUs would all spin on its first core."""
        runtime = self.artifact.runtime
        if self._has_agent and self._on_cpu and not (runtime and runtime.pins_threads):
            if before_any_call and not runtime:
                self._global("farm.start_threads")()
            self._global("farm.pin_threads")()

    def pin_lone_thread(self, core: int | None) -> None:
        """After a call, which shows whether the program has one thread. Without a `core`, where it is."""
        if self._has_agent and self._on_cpu and not self._confined:
            pinned = int(self._global("farm.pin_lone_thread")(-1 if core is None else core))
            self.core = None if pinned < 0 else pinned

    def cpu_seconds(self) -> float | None:
        return float(self._global("farm.cpu_seconds")()) if self._has_agent else None

    def _global(self, name: str) -> Any:
        if name not in self._kept:
            self._kept[name] = self._remote.get_function(name)
        return self._kept[name]

    def _vary_placement(self) -> None:
        """A GPU's driver places its memory as it likes. On a stock server, only the heap can be shifted."""
        if self._on_cpu and self._has_agent:
            self._global("farm.vary_placement")(secrets.randbits(62))
        elif self._on_cpu:
            size = _PAGE_BYTES + secrets.randbelow(_PAGE_BYTES)
            self._kept["spacer"] = tvm.runtime.empty((size,), "uint8", self._device)

    def _load_tensors(self) -> None:
        if any(file.name == TENSOR_INDEX for file in self.artifact.bundle.files):
            self._global("vm.builtin.tensor_cache.load")(self._folder, *self._place)

    def _verify(self, tensors: Sequence[Any]) -> float:
        assert self.artifact.reference
        self._outputs = [tensor.numpy() for tensor in tensors]
        return verify(self._outputs, self._expected, self.artifact.reference)

    def _scramble_outputs(self) -> None:
        """Only floats: an output may be an input or a constant too, and hold indices."""
        for tensor in self._output_tensors():
            if "float" in str(tensor.dtype):
                self.arguments.scramble(tensor)

    def _call(self) -> float:
        function = self._kept["entry"] = self._module[self._function]
        if (
            self.replays
        ):  # The model itself would take other memory than its graph, whose outputs are checked.
            return self._host_timer(None, _REPLAY, 0.0, 1, [])[0][0]
        if self._has_agent:
            return self._host_timer(self._module, self._function, 0.0, 1, self._passed)[0][0]
        start = time.monotonic()
        function(*self._passed)
        self._device.sync()
        return time.monotonic() - start

    def _host_timer(
        self, module: Any, name: str, period_seconds: float, calls: int, passed: Sequence[Any]
    ) -> tuple[Sequence[float], int]:
        packed = self._global("farm.host_timer")(module, name, *self._place, period_seconds, calls, *passed)
        *seconds, missed = struct.unpack(f"{calls + 1}d", packed)
        return seconds, int(missed)

    def _open_engine(self, engine: str, libraries: str | None) -> None:
        opener, version = self._kept["engine"] = self._library["open"], self._library["version"]
        if refusal := " ".join(str(opener(self._folder, libraries)).replace(f"{self._folder}/", "").split()):
            too_old = re.search(r"version `(GLIBC\w*_[0-9.]+)' not found", refusal)
            raise Unsupported(
                f"{engine} needs {too_old[1]}, which this device's system is too old to have"
                if too_old
                else f"{engine} cannot load it: {refusal}"
            )
        self.engine_version = str(version())

    def _upload(self) -> str:
        for file in self.artifact.bundle.files:
            if file_sha256(path := self.artifact.folder / file.name) != file.sha256:
                raise ArtifactLost(f"{path} has changed since it was built")
            self._remote.upload(str(path))
            self.bytes_uploaded += file.size
        return str(self._global("tvm.rpc.server.workpath")(""))

    def _set_inputs(self) -> None:
        if self.artifact.kind != "model":
            return
        setter, given = "set_input", [self.artifact.entry, *self.arguments.tensors]
        if self.artifact.weights:
            setter = "set_input_with_param_module"
            given.append(self._global("vm.builtin.param_module_from_cache")("p", self.artifact.weights))
        if self._has_agent:
            self._global("farm.call_without_copies")(self._vm.module, setter, *given)
        else:
            self._vm.module[setter](*given)

    @functools.cached_property
    def _expected(self) -> list[Array]:
        return self._saved("out")

    def _saved(self, prefix: str) -> list[Array]:
        return despite_other_threads(lambda: saved_arrays(self.artifact, prefix))

    def _on_samples(self) -> list[Array]:
        """Each output, stacked. The last call is on the workload's own inputs again."""
        stacks = self._saved("sample_in")
        inputs = self.arguments.tensors[: len(stacks)]
        own, found = [tensor.numpy() for tensor in inputs], []
        if len(stacks[0]) == 1 and all(map(np.array_equal, own, (stack[0] for stack in stacks))):
            return [output[np.newaxis] for output in self._outputs]
        for arrays in (*zip(*stacks, strict=True), own):
            for tensor, array in zip(inputs, arrays, strict=True):
                tensor.copyfrom(np.asarray(array))
            self._set_inputs()
            self._call()
            found.append([tensor.numpy() for tensor in self._output_tensors()])
        self.retire_outputs()
        return [np.stack(each) for each in zip(*found[:-1], strict=True)]

    def _output_tensors(self) -> list[Any]:
        if self.artifact.kind == "model":
            return _flattened(self._vm.get_outputs(self.artifact.entry))
        written = sorted((*self.artifact.outputs, *self.artifact.updated))
        return [self.arguments.tensors[index] for index in written]

    def _plausible(self, tensor: Tensor) -> Any:
        """Integers may be indices, and zero is always in range."""
        if "float" in tensor.dtype:
            return self.arguments.scramble(tvm.runtime.empty(tensor.shape, tensor.dtype, self._device))
        return tvm.runtime.tensor(np.zeros(tensor.shape, tensor.dtype), self._device)


def _flattened(value: Any) -> list[Any]:
    return [tensor for item in value for tensor in _flattened(item)] if isinstance(value, tuple) else [value]
