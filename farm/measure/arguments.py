"""A program's arguments on its device, the check that it wrote only where it may, and new values for them."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm

from farm.core.errors import WrongResult
from farm.core.runs.workload import Tensor
from farm.measure.accuracy import Array
from farm.measure.session import Session
from farm.measure.verify import saved_arrays

MARGIN_BYTES = 4096
"""A whole page, so that a tensor between margins is aligned as it would be without."""
_MARGIN = np.random.default_rng(0).integers(1, 255, MARGIN_BYTES, dtype=np.uint8)
_MOST_SENT_BYTES = 256 * 1024
"""A larger tensor gets its new values on the device."""
_SPARE_BYTES = 16 * 1024 * 1024
"""Tensors are moved in parts of this size, since a device may have no room for a second copy."""
_NUDGE = 1 - 2**-8
"""It changes a float16 too, and keeps the signs and the order of values, and so a kernel's branches."""


class Arguments:
    def __init__(self, session: Session) -> None:
        self._session, self._device, self._function = session, session.device, session.function
        self._artifact = artifact = session.artifact
        self._random = np.random.default_rng(0)
        self._margins: list[tuple[int, str, Any]] = []
        self._originals: dict[int, Any] = {}
        self.written = artifact.outputs + artifact.updated
        # Without a reference, nothing tells which arguments of a prebuilt function are its outputs.
        self.undeclared = artifact.kind == "function" and not self.written
        if (timed := artifact.timed_check) is None:
            self.tensors = [self._made(index, tensor) for index, tensor in enumerate(artifact.args)]
        else:
            for index in range(len(artifact.args)):
                self._function("vm.builtin.tensor_cache.remove")(f"in_{index}")
            self.tensors = list(map(self._sent, saved_arrays(artifact, f"check{timed}_in")))
        inputs = [] if self.undeclared else [n for n in range(len(artifact.args)) if n not in self.written]
        self._checksums = {index: self.checksum(self.tensors[index]) for index in inputs}
        self.read = [index for index in range(len(artifact.args)) if index not in artifact.outputs]
        self.reset()

    def reset(self) -> None:
        """Left as it is, an output could pass on zeros, or on an earlier call's right answer."""
        for index in self._artifact.outputs:
            self.scramble(self.tensors[index])
        self.restore()

    def replace(self, arrays: Sequence[Array]) -> bool:
        """Give a model's inputs these values, and return whether any had to move to take another size."""
        moved = False
        for index, array in enumerate(arrays):
            if tuple(self.tensors[index].shape) == array.shape:
                self.tensors[index].copyfrom(array)
            else:
                self._session.keep(self.tensors[index])  # The model still points to it.
                self.tensors[index], moved = self._sent(array), True
            self._checksums[index] = self.checksum(self.tensors[index])
        return moved

    def restore(self) -> None:
        """Give the arguments that are changed in place their values back."""
        for index, original in self._originals.items():
            original.copyto(self.tensors[index])

    def restore_each_call(self) -> None:
        """Have the agent do that before each call that it times."""
        for index, original in self._originals.items():
            self._function("farm.restore_each_call")(original, self.tensors[index])

    def find_written(self) -> None:
        """Where nothing declares a function's outputs, take those arguments that have changed by now."""
        if not self.undeclared or not self.tensors:
            return
        self._session.load_tensors()
        for index, tensor in enumerate(self.tensors):
            original = self._function("vm.builtin.tensor_cache.get")(f"in_{index}")
            self._function("vm.builtin.tensor_cache.remove")(f"in_{index}")
            if self.checksum(original) != self.checksum(tensor):
                self._originals[index] = original
                self.read.remove(index)
        self.written = tuple(self._originals)

    def prepare(self, fresh: bool, restore: bool) -> None:
        """Give the arguments new inputs and fresh outputs, or else the values that they hold.

        Either way takes much the same copies, and so leaves the caches and the threads in the same state.
        """
        for index in self.read:
            self._alter(index, fresh)
        for index in self._artifact.outputs:
            declared = self._artifact.args[index]
            count = min(declared.size_bytes, _SPARE_BYTES) // np.dtype(declared.dtype).itemsize
            self.scramble(
                self.tensors[index] if fresh else self._spare._create_view((count,), declared.dtype)
            )
        if fresh or restore:
            self.restore()
        for index, tensor in enumerate(self.tensors):
            self._rotate(tensor, self._artifact.args[index], 0)

    def shuffle(self, index: int) -> bool:
        """Change an input thoroughly, and return whether it has other values then."""
        before = self.checksum(self._source(index))
        self._alter(index, True)
        self._rotate(self._source(index), self._artifact.args[index], 1)
        return self.checksum(self._source(index)) != before

    def check(self) -> None:
        for index, side, margin in self._margins:
            if changed := int(np.count_nonzero(margin.copyto(self._device).numpy() != _MARGIN)):
                raise WrongResult(f"it wrote out of bounds, {side} argument {index}: {changed} bytes changed")
        for index, before in self._checksums.items():
            if self.checksum(self.tensors[index]) != before:
                raise WrongResult(
                    f"it overwrote its input, argument {index}; if it should, declare `in_place: [{index}]`"
                )

    def scramble(self, tensor: Any) -> Any:
        try:
            fill = self._function("tvm.contrib.random.random_fill")
        except AttributeError:  # Someone's own build, without USE_RANDOM.
            return tensor.copyfrom(np.full(tuple(tensor.shape), 7, str(tensor.dtype)))
        fill(tensor)
        return tensor

    def plausible(self, tensor: Tensor) -> Any:
        """Make an argument for a kernel that is timed alone. Integers may be indices, so they are zero."""
        if "float" in tensor.dtype:
            return self.scramble(tvm.runtime.empty(tensor.shape, tensor.dtype, self._device))
        return tvm.runtime.tensor(np.zeros(tensor.shape, tensor.dtype), self._device)

    def checksum(self, tensor: Any) -> int:
        if not self._session.has_agent:
            return zlib.crc32(tensor.numpy().tobytes())
        return int(self._function("farm.checksum")(tensor))

    def _alter(self, index: int, really: bool) -> None:
        """Integers may be indices, so they only change places, which seeded ones can."""
        declared, source = self._artifact.args[index], self._source(index)
        is_float = "float" in declared.dtype
        may_be_the_users = self._artifact.kind == "model" and self._artifact.reference is None
        if not declared.size_bytes or (may_be_the_users and not is_float):
            return
        if declared.size_bytes > _MOST_SENT_BYTES:
            self._rotate(source, declared, int(really))
            return
        values = source.numpy().ravel()
        if really and is_float:
            values *= values.dtype.type(_NUDGE)
        elif really:
            for end in (0, -1):
                if (others := np.flatnonzero(values[1:-1] != values[end]) + 1).size:
                    other = self._random.choice(others)
                    values[[end, other]] = values[[other, end]]
        source.copyfrom(values.reshape(declared.shape))

    def _rotate(self, tensor: Any, declared: Tensor, places: int) -> None:
        """Copy each part of a tensor out and back, this many places further to the front."""
        step = places * np.dtype(declared.dtype).itemsize
        for at in range(0, declared.size_bytes, _SPARE_BYTES):
            size = min(declared.size_bytes - at, _SPARE_BYTES)
            _bytes(tensor, size, at).copyto(_bytes(self._spare, size))
            for length, start, target in ((size - step, step, 0), (step, 0, size - step)):
                if length:
                    _bytes(self._spare, length, start).copyto(_bytes(tensor, length, at + target))

    def _source(self, index: int) -> Any:
        """Return the tensor that an input's values come from."""
        return self._originals.get(index, self.tensors[index])

    @functools.cached_property
    def _spare(self) -> Any:
        size = min(max(arg.size_bytes for arg in self._artifact.args), _SPARE_BYTES)
        return tvm.runtime.empty((size,), "uint8", self._device)

    def _sent(self, array: Array) -> Any:
        return tvm.runtime.empty(array.shape, array.dtype.name, self._device).copyfrom(array)

    def _made(self, index: int, tensor: Tensor) -> Any:
        if index in self._artifact.outputs:
            return self._between_margins(index, tensor)
        loaded = self._function("vm.builtin.tensor_cache.get")(f"in_{index}")
        if index in self._artifact.updated:
            self._originals[index] = loaded
            return self._between_margins(index, tensor)
        if not self.undeclared:
            return loaded
        self._function("vm.builtin.tensor_cache.remove")(f"in_{index}")
        return loaded.copyto(self._between_margins(index, tensor))

    def _between_margins(self, index: int, tensor: Tensor) -> Any:
        """Kernels refuse a tensor with an offset, which only the agent can fold into a CPU's address."""
        front = MARGIN_BYTES if self._session.agent_on_cpu else 0
        end = front + tensor.size_bytes
        whole = tvm.runtime.empty((end + MARGIN_BYTES,), "uint8", self._device)
        # RPC drops a view's offset in a copy to or from the controller, but not in one on the device.
        pattern = tvm.runtime.tensor(_MARGIN, self._device)
        for side, start in [("past the end of", end), *([("before the start of", 0)] if front else [])]:
            margin = _bytes(whole, MARGIN_BYTES, start)
            self._margins.append((index, side, pattern.copyto(margin)))
        view = whole._create_view(tensor.shape, tensor.dtype, front)
        return self._function("farm.without_offset")(view) if front else view


def _bytes(tensor: Any, size: int, start: int = 0) -> Any:
    return tensor._create_view((size,), "uint8", start)
