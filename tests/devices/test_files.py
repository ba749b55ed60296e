import asyncio
import contextlib
import os
import subprocess
from pathlib import Path

import pytest

from farm.core.errors import ArtifactLost, Unreachable
from farm.core.runs.bundle import Bundle
from farm.devices import files
from farm.devices.console import Console
from farm.devices.local import LocalTransport
from farm.devices.ssh import SshTransport
from tests.support.programs import lacking
from tests.support.sshd import Sshd

KB = 1024


def deliver(folder, cache, content, limit=10**9, rehash=True, source=None, user="pi", beside=()):
    (folder / "data").write_bytes(content)
    bundle = Bundle.of([folder / "data"])
    sources = {"data": source or folder / "data"}

    async def send():
        with contextlib.closing(Console(LocalTransport())) as console:
            return await files.deliver(console, bundle, sources, str(cache), limit, user, rehash, beside)

    return asyncio.run(send())


def test_the_least_recently_used_bundles_go_first_and_nothing_else(tmp_path):
    cache = tmp_path / "cache"
    (cache / "my notes").mkdir(parents=True)
    first, second = (deliver(tmp_path, cache, letter * 400 * KB) for letter in (b"a", b"b"))
    os.utime(first.folder, (1, 1))
    os.utime(second.folder, (2, 2))
    assert deliver(tmp_path, cache, b"a" * 400 * KB).bytes_sent == 0
    third = deliver(tmp_path, cache, b"c" * 400 * KB, limit=1000 * KB)
    assert set(cache.iterdir()) == {
        Path(first.folder),
        Path(third.folder),
        cache / "my notes",
        cache / ".in-use",
        cache / ".by-hash",
    }


@pytest.mark.parametrize("rehash", [True, False])
def test_a_file_cut_short_is_sent_again(tmp_path, rehash):
    there = Path(deliver(tmp_path, tmp_path / "cache", b"x" * 1000).folder) / "data"
    there.write_bytes(b"x" * 999)
    assert deliver(tmp_path, tmp_path / "cache", b"x" * 1000, rehash=rehash).bytes_sent == 1000
    assert there.read_bytes() == b"x" * 1000


def test_a_bundle_that_is_used_without_hashing_is_not_old(tmp_path):
    folder = Path(deliver(tmp_path, tmp_path / "cache", b"x").folder)
    os.utime(folder, (1, 1))
    deliver(tmp_path, tmp_path / "cache", b"x", rehash=False)
    assert folder.stat().st_mtime > 1


@pytest.mark.parametrize("content", [b"x" * 500, b"y" * 1000], ids=["cut short", "replaced"])
def test_a_source_that_is_not_what_was_built_leaves_no_file(tmp_path, content):
    (tmp_path / "half").write_bytes(content)
    with pytest.raises(ArtifactLost, match="has changed since it was built"):
        deliver(tmp_path, tmp_path / "cache", b"x" * 1000, source=tmp_path / "half")
    assert not list((tmp_path / "cache").rglob("data"))


def test_a_full_disk_is_named(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "small-disk", disk]).returncode:
        lacking("mounting a small disk needs root")
    try:
        with pytest.raises(Unreachable, match=r"(?s)^disk: .*No space left.*small-disk has \d+ kB free"):
            deliver(tmp_path, disk, b"x" * 4000 * KB)
        assert deliver(tmp_path, disk, b"small").bytes_sent == 5
        first = Path(deliver(tmp_path, disk, b"a" * 36 * KB, limit=1).folder)
        assert deliver(tmp_path, disk, b"b" * 36 * KB, limit=1, beside=[first.name]).bytes_sent == 36 * KB
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_neighbour_does_not_evict_what_a_device_was_just_sent(tmp_path):
    cache = tmp_path / "cache"
    ours = Path(deliver(tmp_path, cache, b"a" * 400 * KB, user="cpu").folder)
    deliver(tmp_path, cache, b"b" * 400 * KB, limit=1, user="gpu")
    assert (ours / "data").exists()
    deliver(tmp_path, cache, b"c" * 400 * KB, limit=1, user="cpu")
    assert not ours.exists()


def test_interleaved_bundles_are_sent_once_and_are_evicted_afterwards(tmp_path):
    cache, contents = tmp_path / "cache", [letter * 400 * KB for letter in (b"a", b"b", b"c")]
    digests = [Path(deliver(tmp_path, tmp_path / "other", each).folder).name for each in contents]
    old = Path(deliver(tmp_path, cache, b"old" * 100 * KB).folder)
    sent = [deliver(tmp_path, cache, each, 500 * KB, beside=digests).bytes_sent for each in contents * 2]
    assert sent == [400 * KB] * 3 + [0] * 3 and not old.exists()
    deliver(tmp_path, cache, b"d" * 400 * KB, 500 * KB)
    assert not any((cache / digest).exists() for digest in digests)


def test_a_link_that_is_lost_in_an_upload_is_not_called_a_disk(tmp_path, monkeypatch):
    with Sshd(tmp_path / "sshd") as server:

        def blocks(*_):
            yield b"x"
            server.stop()
            yield b"x"

        async def send():
            (source := tmp_path / "data").write_bytes(b"xxx")
            console = Console(await SshTransport.open(server.address))
            await files.deliver(console, Bundle.of([source]), {"data": source}, str(tmp_path), 10**9, "pi")

        monkeypatch.setattr(files, "_blocks", blocks)
        with pytest.raises(Unreachable) as caught:
            asyncio.run(send())
    assert caught.value.step == "link"
