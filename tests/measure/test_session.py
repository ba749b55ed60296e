"""What a loaded artifact does with its RPC session."""

import gc
import struct
import weakref
from pathlib import Path
from unittest import mock

import pytest

from farm.core.lab.device import Backend
from farm.core.runs.artifact import Artifact
from farm.core.runs.bundle import Bundle
from farm.measure import kinds, perform
from farm.measure.session import Session
from farm.measure.tasks import Place, TimingTask

EMPTY = Artifact("key", Path(), Bundle(()), "function", "main", ())


class Remote:
    def __init__(self):
        self.asked = []

    def __getattr__(self, name):
        return mock.MagicMock()

    def get_function(self, name):
        if name == "farm.footprint":
            return lambda new_peak: struct.pack("2d", 0, 0)
        if name == "farm.host_timer":
            return lambda *arguments: struct.pack("2d", 0.01, 0)
        if name == "runtime.RPCTimeEvaluator":
            return lambda *given: lambda: struct.pack("d", 0.01) * given[5]
        self.asked.append(name)
        return lambda *arguments: 0


def place(backend):
    return Place("127.0.0.1", 9, "", 1, backend, 0, "folder")


def test_a_session_is_freed_without_a_collection_since_tvm_allows_only_32(monkeypatch):
    remotes = [Remote()]
    remote = weakref.ref(remotes[0])
    monkeypatch.setattr(perform.rpc, "connect", lambda *_, **__: remotes.pop())
    gc.disable()
    try:
        assert perform.perform(place(Backend.CPU), EMPTY, TimingTask(), lambda opening: None).process
        assert remote() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("backend", Backend)
def test_only_a_cpus_threads_are_pinned(backend):
    remote = Remote()
    program = kinds.load(Session(remote, place(backend), EMPTY), "library.so")
    remote.asked.clear()
    program.pin_threads(before_any_call=True)
    program.pin_lone_thread(None)
    assert bool(remote.asked) is (backend is Backend.CPU)
