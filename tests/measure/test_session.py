"""What a loaded artifact does with its RPC session."""

import gc
import struct
import weakref
from pathlib import Path
from unittest import mock

import pytest

from farm.core.artifact import Artifact
from farm.core.bundle import Bundle
from farm.core.device import Backend
from farm.measure import session
from farm.measure.tasks import Place

EMPTY = Artifact("key", Path(), Bundle(()), "function", "main", ())


class Remote:
    def __init__(self):
        self.asked = []

    def __getattr__(self, name):
        return mock.MagicMock()

    def get_function(self, name):
        if name == "farm.footprint":
            return lambda new_peak: struct.pack("2d", 0, 0)
        self.asked.append(name)
        return lambda *arguments: 0


def loaded(monkeypatch, backend):
    monkeypatch.setattr(session.rpc, "connect", lambda *_, **__: Remote())
    return session.loaded(Place("127.0.0.1", 9, "", 1, backend, 0, "folder"), EMPTY)


def test_a_session_is_freed_without_a_collection_since_tvm_allows_only_32(monkeypatch):
    gc.disable()
    try:
        with loaded(monkeypatch, Backend.CPU) as program:
            remote = weakref.ref(program._remote)
        assert remote() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("backend", Backend)
def test_only_a_cpus_threads_are_pinned(monkeypatch, backend):
    with loaded(monkeypatch, backend) as program:
        program._remote.asked.clear()
        program.pin_threads(before_any_call=True)
        program.pin_lone_thread(None)
        assert bool(program._remote.asked) is (backend is Backend.CPU)
