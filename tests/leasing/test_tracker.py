import asyncio
import json
import socket
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from farm.core.lab.device import Device
from farm.leasing import client, tracker, wire
from farm.leasing.queue import Grant
from tests.support.bench import Bench, connect, packet, receive
from tests.support.lab import until

TOKEN = "0123456789abcdef"


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    workdir = str(tmp_path_factory.mktemp("device"))
    with Bench(Device("pi", pool="boards", workdir=workdir, exclusive=False), token=TOKEN) as started:
        started.wait_for("pi", "idle")
        yield started


def greeted(bench):
    connection = socket.create_connection(bench.address, timeout=30)
    connection.sendall(wire.TRACKER_MAGIC)
    assert receive(connection, 4) == wire.TRACKER_MAGIC
    return connection


def ask(connection, message):
    connection.sendall(wire.encode(message))
    return reply(connection)


def reply(connection):
    return json.loads(receive(connection, *struct.unpack("<i", receive(connection, 4))))


def test_an_unknown_key_is_refused_with_the_nearest(bench):
    with pytest.raises(client.Refused, match='did you mean "boards"'):
        bench.request(f"{TOKEN}/board")


@pytest.mark.parametrize("key", ["pi", "wrong/pi", f"{TOKEN[:-1]}/pi", "/pi", "é/pi"])
def test_a_key_without_the_token_is_refused(bench, key):
    with pytest.raises(client.Refused, match="TOKEN/key"):
        bench.request(key)
    with greeted(bench) as server:
        assert ask(server, [3, key, [9090, "one-time"], None])[0] == -1


def test_the_summary_shows_no_token_and_no_ticket(bench):
    with greeted(bench) as server, greeted(bench) as anyone:
        assert ask(server, [5, {"key": f"server:{TOKEN}/stock", "addr": [None, 9090]}]) == 0
        assert ask(server, [3, f"{TOKEN}/stock", [9090, f"{TOKEN}/stock:0.5"], None]) == 0
        summary = ask(anyone, [6])[1]
    assert sorted(item["key"] for item in summary["server_info"]) == [
        "server:boards",
        "server:pi",
        "server:stock",
    ]
    assert TOKEN not in json.dumps(summary) and "farm:" not in json.dumps(summary)


def test_only_a_device_host_may_offer_devices(bench):
    for message in ([100, "guess", 1], [101, "pi", ["pi"], "ticket", None]):
        with greeted(bench) as stranger:
            assert ask(stranger, message)[0] == -1


def test_the_gateway_takes_a_granted_key_once_and_no_other(bench):
    grant = bench.request(f"{TOKEN}/boards")
    for guess in ("pi", f"{TOKEN}/pi", "", grant.ticket[:-1], "é"):
        with pytest.raises(PermissionError):
            connect(Grant(grant.host, grant.port, guess))
    with connect(grant), pytest.raises(PermissionError):
        connect(grant)
    bench.wait_for("pi", "idle")
    with pytest.raises(PermissionError):
        connect(grant)


def test_a_lease_that_is_never_used_lapses(bench):
    unused = bench.request(f"{TOKEN}/pi")
    with bench.lease(f"{TOKEN}/pi"), pytest.raises(PermissionError):
        connect(unused)


def test_a_frozen_client_loses_the_device_at_its_deadline_and_is_told_why(bench):
    with bench.lease(f"{TOKEN}/pi", seconds=0.5) as frozen, bench.lease(f"{TOKEN}/pi"):
        code, body = packet(frozen)
    assert code == 5 and b"RPCSessionTimeoutError" in body


def test_a_client_that_dies_in_the_queue_is_forgotten(bench):
    with bench.lease(f"{TOKEN}/pi"):
        with greeted(bench) as waiting:
            waiting.sendall(wire.encode([4, f"{TOKEN}/pi", "", 9]))
            until(lambda: bench.do(bench.tracker.queue.waiting))
        until(lambda: not bench.do(bench.tracker.queue.waiting))


def test_silent_and_stalled_peers_are_dropped_and_delay_nobody(bench, monkeypatch):
    monkeypatch.setattr(wire, "STALL_SECONDS", 2)
    with bench.lease(f"{TOKEN}/pi") as earlier:
        gateway = earlier.getpeername()
    stalled = [socket.create_connection(bench.address), greeted(bench), socket.create_connection(gateway)]
    stalled[1].sendall(b"\x20\0\0\0[4, ")
    with bench.lease(f"{TOKEN}/pi"):
        pass
    for connection in stalled:
        with connection:
            connection.settimeout(30)
            assert connection.recv(1) == b""


def test_limits_are_refused_by_name(bench, monkeypatch):
    with greeted(bench) as greedy:
        greedy.sendall(struct.pack("<i", 2**30))
        assert "the limit is 65536" in reply(greedy)[1]
    monkeypatch.setattr(tracker, "MAX_CONNECTIONS", 1)  # The device group's own link.
    with pytest.raises(client.Refused, match="limit of 1 connections"):
        bench.request(f"{TOKEN}/pi")


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 103) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.sampled_from(["key", "addr"]), inner),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.binary(max_size=24)
    | st.tuples(st.integers(0, 8), st.lists(JSON, max_size=4)).map(lambda m: wire.encode([m[0], *m[1]]))
)
def test_no_message_harms_the_tracker(bench, data):
    with greeted(bench) as peer:
        peer.sendall(data)
    with greeted(bench) as anyone:
        assert ask(anyone, [6])[1]["queue_info"].keys() == {"pi", "boards"}


@settings(derandomize=True, deadline=None)
@given(st.lists(JSON, max_size=4), st.integers(1, 9))
def test_messages_survive_any_split(messages, size):
    async def received():
        reader, data = asyncio.StreamReader(), b"".join(map(wire.encode, messages))

        async def feed():
            for start in range(0, len(data), size):
                reader.feed_data(data[start : start + size])
                await asyncio.sleep(0)

        feeding = asyncio.create_task(feed())
        found = [await wire.receive(reader, 10_000) for _ in messages]
        await feeding
        return found

    assert asyncio.run(received()) == messages
