import asyncio
import contextlib
import stat
import threading

import pytest

from farm.core.errors import FarmError, FarmStopped, Unreachable
from farm.core.system import socket_calls
from farm.core.system.loop import Loop
from farm.core.system.socket_calls import Caller, answer_calls
from tests.support import lab


class Service:
    def __init__(self):
        self.events = []

    async def echo(self, value):
        return value

    async def fail(self):
        raise Unreachable("login", "no key fits")

    async def fail_oddly(self):
        raise ValueError(threading.Lock())

    async def wait(self):
        self.events.append("waiting")
        try:
            await asyncio.Event().wait()
        finally:
            self.events.append("cancelled")

    async def freeze(self, name):
        getattr(self, name).wait(60)

    def note(self, word):
        self.events.append(word)


class Pair:
    def __init__(self, stack, path):
        self.path, self.service = path, Service()
        self.there, self.here = Loop(), Loop()
        stack.callback(self.end, self.there)
        stack.callback(self.end, self.here)
        self._ended = set()
        self.there.wait(answer_calls(path, {"Service": self.service}))
        self.caller = self.here.wait(Caller.open(path))

    def call(self, method, *arguments):
        return self.here.wait(getattr(self.caller.proxy(Service), method.__name__)(*arguments))

    def begin_waiting(self):
        waiting = self.here.start(self.caller.proxy(Service).wait())
        lab.until(lambda: self.service.events == ["waiting"])
        return waiting

    def end(self, loop):
        if loop not in self._ended:
            self._ended.add(loop)
            loop.close()


@pytest.fixture
def pair(tmp_path, monkeypatch):
    monkeypatch.setattr(socket_calls, "BEAT_SECONDS", 0.02)
    (folder := tmp_path / ("long" * 40)).mkdir()
    with contextlib.ExitStack() as stack:
        yield Pair(stack, folder / "serve.sock")


def test_values_and_errors_cross_whole_and_only_the_owner_can_connect(pair):
    assert pair.call(Service.echo, large := b"x" * 5_000_000) == large
    with pytest.raises(Unreachable) as raised:
        pair.call(Service.fail)
    assert (raised.value.step, raised.value.detail) == ("login", "no key fits")
    with pytest.raises(FarmError, match="the farm failed: ValueError"):
        pair.call(Service.fail_oddly)
    assert stat.S_IMODE(pair.path.stat().st_mode) == 0o600


def test_calls_begin_in_order(pair):
    for word in range(100):
        pair.caller.begin(Service.note, word)
    pair.call(Service.echo, None)
    assert pair.service.events == list(range(100))


@pytest.mark.parametrize("hang_up", [False, True])
def test_a_call_ends_there_when_its_caller_gives_up(pair, hang_up):
    waiting = pair.begin_waiting()
    pair.end(pair.here) if hang_up else waiting.cancel()
    lab.until(lambda: pair.service.events == ["waiting", "cancelled"])


def test_a_long_call_is_waited_for_until_the_service_stops(pair):
    waiting = pair.begin_waiting()
    with pytest.raises(TimeoutError):
        waiting.result(2 * socket_calls.SILENT_BEATS * socket_calls.BEAT_SECONDS)
    pair.end(pair.there)
    for attempt in (lambda: waiting.result(60), lambda: pair.call(Service.echo, 1)):
        with pytest.raises(FarmStopped, match="has stopped"):
            attempt()


def test_a_frozen_service_is_given_up(pair):
    pair.service.thaw = threading.Event()
    with pytest.raises(FarmStopped, match="has not answered"):
        pair.call(Service.freeze, "thaw")
    pair.service.thaw.set()
