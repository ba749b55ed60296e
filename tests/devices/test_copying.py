"""`farm copy` beside the real `cp`, in both directions."""

import asyncio
import io
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from farm.core.errors import FarmError
from farm.core.lab.device import Device
from farm.devices import copying
from farm.devices.local import LocalTransport
from farm.devices.ssh import SshTransport
from tests.support import copies
from tests.support.programs import lacking, need

DEVICE = Device("pi")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (folder := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(folder))
    return folder


def put(source, destination):
    asyncio.run(copying.put(LocalTransport(), source, str(destination)))


def get(source, destination):
    asyncio.run(copying.get(LocalTransport(), DEVICE, str(source), Path(destination)))


@pytest.mark.parametrize("case", copies.CASES)
@pytest.mark.parametrize("copy", [put, get])
@pytest.mark.parametrize("tools", ["gnu", "busybox"])
def test_it_does_what_cp_does(tmp_path, monkeypatch, case, copy, tools):
    def copied(source, destination):
        if tools == "busybox":
            (tmp_path / "bin").mkdir()
            for name in ("tar", "cp", "mv", "stat", "readlink", "mktemp", "chown", "chmod", "dirname"):
                (tmp_path / "bin" / name).symlink_to(need("busybox", "busybox"))
            monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
        try:
            copy(source, destination)
        except FarmError:
            return False
        return True

    copies.compare_with_cp(tmp_path, case, copied)


def test_it_does_what_cp_does_over_ssh(tmp_path, sshd):
    async def there_and_back(source, destination, direction):
        transport = await SshTransport.open(sshd.address)
        try:
            if direction == "put":
                await copying.put(transport, source, destination)
            else:
                await copying.get(transport, DEVICE, source, Path(destination))
        finally:
            await transport.close()
        return True

    for way in ("put", "get"):
        copies.compare_with_cp(
            tmp_path / way, "merge", lambda *paths, way=way: asyncio.run(there_and_back(*paths, way))
        )


@pytest.mark.parametrize("copy", [put, get])
@pytest.mark.parametrize(("source", "destination"), [("d/big", "disk"), ("d/.", "disk"), ("d/.", "links")])
def test_a_full_disk_leaves_the_earlier_file(tmp_path, copy, source, destination):
    for name in ("d", "disk", "links"):
        (tmp_path / name).mkdir()
    (tmp_path / "d/big").write_bytes(os.urandom(1 << 20))
    (tmp_path / "links/big").symlink_to("../disk/big")
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "none", tmp_path / "disk"]).returncode:
        lacking("a small disk needs root, to mount it")
    try:
        (tmp_path / "disk/big").write_text("earlier")
        with pytest.raises(FarmError, match=r"No space left|Wrote only"):
            copy(f"{tmp_path}/{source}", tmp_path / destination)
        assert {file.name: file.read_text() for file in (tmp_path / "disk").iterdir()} == {"big": "earlier"}
    finally:
        subprocess.run(["umount", tmp_path / "disk"], check=True)


def test_an_archive_that_is_cut_short_replaces_nothing(tmp_path, home, monkeypatch):
    for folder, content in ((home / "d", "new" * 9999), (tmp_path / "d", "earlier")):
        folder.mkdir()
        (folder / "a").write_text(content)
    stand_in_tar(tmp_path, monkeypatch, f'{shutil.which("tar")} "$@" | head -c 9000; exit 137')
    with pytest.raises(FarmError, match="137"):
        get("d", tmp_path)
    assert {file.name: file.read_text() for file in (tmp_path / "d").iterdir()} == {"a": "earlier"}


def test_a_kill_leaves_the_earlier_file_and_no_draft(tmp_path):
    (here := tmp_path / "here").mkdir()
    (here / "a").write_text("earlier")
    program = (
        "import pathlib, sys; from farm.core.system.placing import Placer; "
        "Placer(pathlib.Path(sys.argv[1]), 'a').file('.', 0o644, sys.stdin.buffer)"
    )
    with subprocess.Popen([sys.executable, "-c", program, here], stdin=subprocess.PIPE) as process:
        process.stdin.write(bytes(4 << 20))  # More than a pipe holds, so it has begun to write.
        process.kill()
    assert {file.name: file.read_text() for file in here.iterdir()} == {"a": "earlier"}


def test_a_file_whose_size_is_false_arrives_whole(tmp_path):
    get("/proc/version", tmp_path)
    assert (tmp_path / "version").read_text() == Path("/proc/version").read_text()


def test_a_device_cannot_write_through_a_link_that_it_sent(tmp_path, home):
    (secret := tmp_path / "secret").write_text("mine")
    (here := tmp_path / "here").mkdir()
    (home / "d").mkdir()
    (home / "d/a").symlink_to(secret)
    get("d", here)
    (home / "d/a").unlink()
    (home / "d/a").write_text("theirs")
    with pytest.raises(FarmError, match="a link that an earlier copy made"):
        get("d", here)
    assert secret.read_text() == "mine"


@pytest.mark.parametrize("name", ["../planted", "./up/planted", "{}/planted"])
def test_a_device_cannot_name_a_file_outside_the_copy(tmp_path, monkeypatch, name):
    top, link = tarfile.TarInfo("."), tarfile.TarInfo("./up")
    top.type, top.mode, link.type, link.linkname = tarfile.DIRTYPE, 0o755, tarfile.SYMTYPE, ".."
    with tarfile.open(tmp_path / "sent.tar", "w") as archive:
        for member in (top, link, tarfile.TarInfo(name.format(tmp_path))):
            archive.addfile(member, io.BytesIO())
    stand_in_tar(tmp_path, monkeypatch, f"cat {tmp_path}/sent.tar")
    with pytest.raises(FarmError, match="outside"):
        get(".", tmp_path / "here")
    assert not (tmp_path / "planted").exists()


@pytest.mark.parametrize("source", ["~", "~/", "", ".", "inner/.."])
def test_a_folder_without_a_name_gives_its_contents(tmp_path, home, source):
    (home / "inner").mkdir()
    (home / "inner/a").write_text("a")
    (here := tmp_path / "here").mkdir()
    get(source, here)
    assert (here / "inner/a").read_text() == "a"


def test_what_can_be_copied_arrives_and_the_rest_is_named(tmp_path, home):
    (home / "logs").mkdir()
    (home / "logs/a").write_text("a")
    os.mkfifo(home / "logs/pipe")
    with pytest.raises(FarmError, match=r"only in part.*pipe"):
        get("logs", tmp_path)
    assert (tmp_path / "logs/a").read_text() == "a"


def test_a_growing_file_is_copied(tmp_path, home, monkeypatch):
    (home / "log").write_text("a")
    stand_in_tar(
        tmp_path, monkeypatch, '/bin/tar "$@"; echo "tar: log: file changed as we read it" >&2; exit 1'
    )
    get(".", tmp_path)
    assert (tmp_path / "log").read_text() == "a"


def stand_in_tar(folder, monkeypatch, script):
    (folder / "tar").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "tar").chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=":")
