import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from farm.config import load_inventory
from farm.config.editing import append_device
from farm.core.lab.device import Device, Ssh

ENTRY = {"ssh": "me@new"}
NEW = Device("new", Ssh("new", user="me"))


def names(path):
    return [device.name for device in load_inventory(path).devices]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("# größe 🍓", "# größe 🍓\ndevices:\n  new:\n    ssh: me@new\n"),
        ("---\n...\n", "---\ndevices:\n  new:\n    ssh: me@new\n...\n"),
        ("defaults: {}\n...\n", "defaults: {}\ndevices:\n  new:\n    ssh: me@new\n...\n"),
        ("devices: # none\n", "devices: # none\n  new:\n    ssh: me@new\n"),
        ("devices: {} # none\n", "devices: # none\n  new:\n    ssh: me@new\n"),
        ("devices: []", "devices:\n  - name: new\n    ssh: me@new\n"),
        (
            "devices: # é🍓\n    a:\n        local: yes # here\n\n# all\ndefaults:\n",
            "devices: # é🍓\n    a:\n        local: yes # here\n"
            "    new:\n      ssh: me@new\n\n# all\ndefaults:\n",
        ),
        (
            "devices:\n- name: a\n  local: yes\n  power_cycle: |\n    x\ndefaults:",
            "devices:\n- name: a\n  local: yes\n  power_cycle: |\n    x\n"
            "- name: new\n  ssh: me@new\ndefaults:",
        ),
        ("- {name: a, local: yes}", "- {name: a, local: yes}\n- name: new\n  ssh: me@new\n"),
        ("devices: {a: {local: yes},} # c", 'devices: {a: {local: yes}, "new": {"ssh": "me@new"},} # c'),
        ('{"devices": []}', '{"devices": [{"name": "new", "ssh": "me@new"}]}'),
        (
            '{"devices": {\n\t"a": {"local": true}\n}}',
            '{"devices": {\n\t"a": {"local": true},\n\t"new": {"ssh": "me@new"}\n}}',
        ),
    ],
)
@pytest.mark.parametrize(("codec", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_only_the_new_lines_change(write, before, after, codec, newline):
    newline = newline if "\n" in before else "\n"
    path = Path(write(before.replace("\n", newline).encode(codec)))
    append_device(path, "new", ENTRY)
    assert path.read_bytes() == after.replace("\n", newline).encode(codec)
    assert load_inventory(path).devices[-1] == NEW


def test_creates_yaml_or_json(tmp_path):
    append_device(tmp_path / "new/lab.yaml", "01", {"ssh": {"host": "no", "identity_file": Path("/a b")}})
    assert load_inventory(tmp_path / "new/lab.yaml").devices == (
        Device("01", Ssh("no", identity_file=Path("/a b"))),
    )
    append_device(tmp_path / "lab.json", "new", ENTRY)
    assert json.loads((tmp_path / "lab.json").read_text()) == {"devices": {"new": ENTRY}}


def test_after_a_range_and_beside_escaped_json(write):
    name = write("devices:\n  a[1:2]: {local: true}\n")
    append_device(name, "new", ENTRY)
    assert names(name) == ["a1", "a2", "new"]
    name = write(json.dumps({"devices": {"🍓": {"local": True}}}))
    append_device(name, "new", ENTRY)
    assert names(name) == ["🍓", "new"]


@pytest.mark.parametrize(
    ("name", "entry", "message"),
    [("a", ENTRY, "already"), ("b c", ENTRY, "white space"), ("b", {"shh": "x"}, 'did you mean "ssh"?')],
)
def test_a_bad_outcome_is_not_written(write, refusal, tmp_path, name, entry, message):
    path = tmp_path / write("devices:\n  a: {local: true}\n")
    assert message in refusal(append_device, path, name, entry)
    assert path.read_text() == "devices:\n  a: {local: true}\n"
    assert list(tmp_path.iterdir()) == [path]


def test_keeps_a_link_and_the_mode(write, tmp_path):
    real = tmp_path / write("devices:\n")
    real.chmod(0o640)
    (tmp_path / "link.yaml").symlink_to(real)
    append_device("link.yaml", "new", ENTRY)
    assert (names(real), real.stat().st_mode & 0o777) == (["new"], 0o640)


def test_additions_at_once_are_all_kept(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: append_device(tmp_path / "lab.yaml", name, ENTRY), "abcdefgh"))
    assert sorted(names(tmp_path / "lab.yaml")) == list("abcdefgh")
