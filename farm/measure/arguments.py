"""A program's arguments on its device, and the check that it wrote only where it may."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import tvm

from farm.core.artifact import Artifact
from farm.core.errors import WrongResult
from farm.core.workload import Tensor

MARGIN_BYTES = 4096
"""A whole page, so that a tensor between margins is aligned as it would be without."""
_MARGIN = np.random.default_rng(0).integers(1, 255, MARGIN_BYTES, dtype=np.uint8)


class Arguments:
    def __init__(
        self, artifact: Artifact, device: Any, function: Callable[[str], Any], has_agent: bool, on_cpu: bool
    ) -> None:
        """`function` gives the session's functions by name."""
        self._artifact = artifact
        self._device = device
        self._on_cpu = on_cpu
        self._function = function
        self._has_agent = has_agent
        self._margins: list[tuple[int, str, Any]] = []
        self._originals: dict[int, Any] = {}
        self._written = artifact.outputs + artifact.updated
        # Without a reference, nothing tells which arguments of a prebuilt function are its outputs.
        self._unknown = artifact.kind == "function" and not self._written
        self.tensors = [self._made(index, tensor) for index, tensor in enumerate(artifact.args)]
        inputs = [] if self._unknown else [n for n in range(len(artifact.args)) if n not in self._written]
        self._checksums = {index: self._checksum(self.tensors[index]) for index in inputs}
        self.reset()

    def reset(self) -> None:
        """Left as it is, an output could pass on zeros, or on an earlier call's right answer."""
        for index in self._artifact.outputs:
            self.scramble(self.tensors[index])
        for index, original in self._originals.items():
            original.copyto(self.tensors[index])

    def check(self) -> None:
        for index, side, margin in self._margins:
            if changed := int(np.count_nonzero(margin.copyto(self._device).numpy() != _MARGIN)):
                raise WrongResult(f"it wrote out of bounds, {side} argument {index}: {changed} bytes changed")
        for index, before in self._checksums.items():
            if self._checksum(self.tensors[index]) != before:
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

    def _made(self, index: int, tensor: Tensor) -> Any:
        if index in self._artifact.outputs:
            return self._between_margins(index, tensor)
        loaded = self._function("vm.builtin.tensor_cache.get")(f"in_{index}")
        if index in self._artifact.updated:
            self._originals[index] = loaded
            return self._between_margins(index, tensor)
        if not self._unknown:
            return loaded
        self._function("vm.builtin.tensor_cache.remove")(f"in_{index}")
        return loaded.copyto(self._between_margins(index, tensor))

    def _between_margins(self, index: int, tensor: Tensor) -> Any:
        """Kernels refuse a tensor with an offset, which only the agent can fold into a CPU's address."""
        front = MARGIN_BYTES if self._has_agent and self._on_cpu else 0
        end = front + math.prod(tensor.shape) * np.dtype(tensor.dtype).itemsize
        whole = tvm.runtime.empty((end + MARGIN_BYTES,), "uint8", self._device)
        # RPC drops a view's offset in a copy to or from the controller, but not in one on the device.
        pattern = tvm.runtime.tensor(_MARGIN, self._device)
        for side, start in [("past the end of", end), *([("before the start of", 0)] if front else [])]:
            margin = whole._create_view((MARGIN_BYTES,), "uint8", start)
            self._margins.append((index, side, pattern.copyto(margin)))
        view = whole._create_view(tensor.shape, tensor.dtype, front)
        return self._function("farm.without_offset")(view) if front else view

    def _checksum(self, tensor: Any) -> int:
        if not self._has_agent:
            return zlib.crc32(tensor.numpy().tobytes())
        return int(self._function("farm.checksum")(tensor))
