import asyncio

import pytest

from farm.core.device import Device
from farm.core.errors import FarmError
from farm.devices import commands
from farm.devices.local import LocalTransport

DEVICE = Device("pi")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (folder := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(folder))
    return folder


def put(source, destination):
    asyncio.run(commands.put(LocalTransport(), source, destination))


def get(source, destination):
    asyncio.run(commands.get(LocalTransport(), DEVICE, source, destination))


def test_the_status_is_read_although_something_left_running_prints_on():
    ignored = [].append
    assert (
        asyncio.run(commands.run(LocalTransport(), DEVICE, "yes & sleep 0.1; exit 3", ignored, ignored)) == 3
    )


def test_a_link_lands_under_its_own_name(tmp_path, home):
    (tmp_path / "lib.so.1").write_text("code")
    (tmp_path / "lib.so").symlink_to("lib.so.1")
    put(tmp_path / "lib.so", ".")
    assert {file.name: file.read_text() for file in home.iterdir()} == {"lib.so": "code"}


def test_a_file_does_not_replace_a_folder(tmp_path, home):
    (home / "bench").mkdir()
    (tmp_path / "bench").write_text("code")
    with pytest.raises(FarmError, match="bench is a folder"):
        put(tmp_path / "bench", ".")
    assert list(home.rglob("*")) == [home / "bench"]


@pytest.mark.parametrize("source", ["~", "~/", "", ".", "inner/.."])
def test_a_folder_without_a_name_gives_its_contents(tmp_path, home, source):
    (home / "inner").mkdir()
    (home / "inner/a").write_text("a")
    (here := tmp_path / "here").mkdir()
    get(source, here)
    assert (here / "inner/a").read_text() == "a"


@pytest.mark.parametrize(("source", "packed"), [("/", "-C / -chf - ./."), ("/etc", "-C / -chf - ./etc")])
def test_a_path_at_the_root_is_not_looked_for_at_home(tmp_path, monkeypatch, source, packed):
    stand_in_tar(tmp_path, monkeypatch, 'echo "$@" >&2; exit 2')
    with pytest.raises(FarmError) as raised:
        get(source, tmp_path)
    assert str(raised.value) == packed


def test_what_can_be_read_arrives_and_the_rest_is_named(tmp_path, home):
    (home / "logs").mkdir()
    (home / "logs/a").write_text("a")
    (home / "logs/dangling").symlink_to("nowhere")
    with pytest.raises(FarmError, match=r"only in part.*dangling"):
        get("logs", tmp_path)
    assert (tmp_path / "logs/a").read_text() == "a"


def test_a_growing_file_is_copied(tmp_path, home, monkeypatch):
    (home / "log").write_text("a")
    stand_in_tar(
        tmp_path, monkeypatch, '/bin/tar "$@"; echo "tar: log: file changed as we read it" >&2; exit 1'
    )
    get("log", tmp_path)
    assert (tmp_path / "log").read_text() == "a"


def stand_in_tar(folder, monkeypatch, script):
    (folder / "tar").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "tar").chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=":")
