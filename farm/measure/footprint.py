"""What a model costs its process besides its calls: the time to load it, and its memory."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from farm.core.result import Process
from farm.measure.session import Session


class FootprintMeter:
    """It reads the agent's counters. On someone else's server it measures nothing."""

    def __init__(self, session: Session) -> None:
        self._session, self._artifact = session, session.artifact
        self._load_seconds = 0.0
        self._load_peak = 0
        self._after_call: dict[str, Any] = {}

    @contextlib.contextmanager
    def loading(self, new_peak: bool = False) -> Iterator[None]:
        """Measure one step of loading. A `new_peak` forgets what verification has used and freed."""
        start, _ = self._read(new_peak)
        yield
        end, peak = self._read()
        self._load_seconds += end - start
        if self._artifact.weights:  # They are read through a buffer, wherever the model is shipped.
            self._load_peak = max(self._load_peak, peak)

    def note_first_call(self, seconds: float) -> None:
        """Read the peaks of memory, which must be done before anything is verified."""
        # Verification keeps a second copy of each argument that is changed in place.
        copies = sum(self._artifact.args[index].size_bytes for index in self._artifact.updated)
        on_cpu, (_, peak) = not self._session.on_gpu, self._read()
        self._after_call = {
            "first_call_seconds": seconds,
            "peak_memory_bytes": max(peak - copies * on_cpu, self._load_peak) if peak else None,
        }
        # Another engine does not allocate through the plug-in, and a device's own TVM build has none.
        if self._session.has_agent and not on_cpu and self._artifact.runtime is None:
            with contextlib.suppress(AttributeError):
                held = int(self._session.function(f"farm.peak_memory.{self._session.place.backend}")())
                self._after_call["peak_gpu_memory_bytes"] = held - copies

    def added_to(self, process: Process) -> Process:
        found = {"load_seconds": self._load_seconds, **self._after_call}
        return replace(process, **found) if self._session.has_agent else process

    def _read(self, new_peak: bool = False) -> tuple[float, int]:
        packed = self._session.ask_agent("farm.footprint", new_peak)
        clock, peak = struct.unpack("2d", packed) if packed else (0.0, 0)
        return clock, int(peak)
