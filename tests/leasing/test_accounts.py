import asyncio
import json
import os
import socket

import pytest

from farm.leasing import accounts, wire
from farm.leasing.tracker import Tracker

NOBODY = 65534
LEASE, OFFER = [4, "board", "", 1], [3, "board", [9090, "one-time"], None]
ANNOUNCE = [5, {"key": "server:board", "addr": [None, 9090]}]


def test_only_an_open_connection_has_an_owner():
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()):
            accepted, peer = server.accept()
            assert accounts.uid_of(peer, server.getsockname()) == os.geteuid()
        with accepted:
            assert accounts.uid_of(peer, server.getsockname()) is None
        assert accounts.uid_of(server.getsockname(), ("127.0.0.1", 9)) is None


async def answers(uid, *messages):
    """From a tracker without a token, each over a connection of its own whose socket that account owns."""
    found, writers = [], []
    async with await Tracker("secret").listen("127.0.0.1", 0) as server:
        for message in messages:
            own = os.geteuid()
            os.seteuid(uid)
            end = socket.socket()
            os.seteuid(own)
            end.connect(server.sockets[0].getsockname())
            reader, writer = await asyncio.open_connection(sock=end)
            writers.append(writer)
            writer.write(wire.TRACKER_MAGIC + wire.encode(message))
            await reader.readexactly(len(wire.TRACKER_MAGIC))
            found.append(await wire.receive(reader, wire.MAX_REPLY_BYTES))
        for writer in writers:
            writer.close()
    return found


def test_the_farms_own_user_needs_no_token():
    granted = [0, ["127.0.0.1", 9090, "one-time"]]
    assert asyncio.run(answers(os.geteuid(), ANNOUNCE, OFFER, LEASE)) == [0, 0, granted]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another account")
def test_another_account_can_neither_lease_nor_offer_a_device():
    for answer in asyncio.run(answers(NOBODY, ANNOUNCE, OFFER, LEASE)):
        assert "serves only the account that runs it" in json.dumps(answer)
