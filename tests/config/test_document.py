"""Files as people really save them."""

import contextlib
import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from farm.config import limits, load_inventory
from farm.config.device_model import DeviceModel
from farm.config.inventory import parse_inventory
from farm.core.errors import InputError
from farm.core.lab.device import Backend, Device, Ssh

CLEAN = """\
devices:
  größe:
    ssh: me@one
    backend: cuda
  two:
    ssh: me@two
    backend: cuda
"""
DEVICES = (
    Device("größe", Ssh("one", user="me"), Backend.CUDA),
    Device("two", Ssh("two", user="me"), Backend.CUDA),
)
LIST = "- {name: größe, ssh: me@one, backend: cuda}\n- {name: two, ssh: me@two, backend: cuda}\n"
SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=100)

SAVED = {
    **{codec: CLEAN.encode(codec) for codec in ("utf-8-sig", "utf-16", "utf-32")},
    "big-endian": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "markers": f"%YAML 1.2\n---\n{CLEAN}...\n---\n",
    "empty sections": f"defaults:\n{CLEAN}    labels:\n    env: {{}}\n    pool: ''\n",
    "json": json.dumps({"$schema": "x"} | yaml.safe_load(CLEAN), indent="\t"),
    "list": f"devices:\n{LIST}",
    "list of names": CLEAN.replace("  größe", "- größe").replace("  two", "- two"),
    "bare list": LIST,
    "spaces": CLEAN.replace(": ", " :   ").replace("me@two", "' me@two '").replace("\n", "  \n"),
    "decomposed": CLEAN.replace("ö", "o\u0308"),
    "anchors": "common: &gpu {backend: cuda, ssh: no}\ndevices:\n"
    "  größe: &one {ssh: me@one, <<: *gpu}\n  two: {<<: [*one, *gpu], ssh: me@two}\n",
}


@pytest.mark.parametrize("form", SAVED)
def test_gives_the_same_devices(write, form):
    assert load_inventory(write(SAVED[form])).devices == DEVICES


def test_json_escapes_beyond_the_basic_plane(write):
    name = write(json.dumps({"devices": {"pi-🍓": {"local": True}}}))
    assert load_inventory(name).devices[0].name == "pi-🍓"


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("  two:", "  größe:", 5, 'duplicate key "größe", first on line 2'),
        ("  two:", "devices:\n  two:", 5, 'duplicate key "devices"'),
        ("  two:", "---\ndevices:\n  two:", 5, "second document"),
        ("  two:", "two: &unused", 5, 'indent it under "devices:"'),
        ("  two:", "two:", 5, 'indent it under "devices:"'),
        ("    ssh: me@two", "\tssh: me@two", 6, "a tab"),
        ("    ssh: me@one", "\tssh: me@one", 3, "a tab"),
        ("  two:", "  two", 5, 'a colon is missing after "two"'),
        ("  größe:", "  größe", 2, 'a colon is missing after "größe"'),
        ("devices:", "devices", 1, 'a colon is missing after "devices"'),
        ("ssh: me@two", "ssh me@two:22", 6, 'a colon is missing after "ssh"'),
        ("backend: cuda\n  two", "backend cuda\n  two", 4, 'a colon is missing after "backend"'),
        ("ssh: me@two", "ssh:me@two", 6, "a space is missing"),
        ("ssh: me@two", "ssh = me@two", 6, '"key: value"'),
        ("ssh: me@two", "ssh: 'me@two", 6, "never closed"),
        ("ssh: me@two", "ssh: {host: two", 6, "not closed"),
        ("ssh: me@two", "ssh: {host: two-[1:2].lab}", 6, "put quotes"),
        ("ssh: me@two", "ssh: [::1]", 6, "put quotes"),
        ("ssh: me@two", "ssh: [::1]:22", 6, "put quotes"),
        ("ssh: me@two", 'ssh: "C:\\Users"', 6, "single quotes"),
        ("ssh: me@two", "ssh: *two", 6, '"&two"'),
        ("ssh: me@two", "ssh: &loop [*loop]", 6, '"&loop"'),
        ("ssh: me@two", "ssh: !secret two", 6, 'the tag "!secret"'),
        ("ssh: me@two", "ssh: me@\x07two", 6, "U+0007"),
        ("    ssh: me@two", "\u00a0\u00a0\u00a0\u00a0ssh: me@two", 6, "no-break"),
        ("    backend: cuda\n  two", "      backend: cuda\n  two", 4, "line this key up"),
        ("    backend: cuda\n  two", "   backend: cuda\n  two", 4, "indentation"),
        ("ssh: me@two", "ssh:\u00a0me@two", 6, "no-break"),
        ("devices:", "```yaml\ndevices:", 1, "Markdown fence"),
        ("  two:", "  // spare\n  two:", 5, "a comment starts"),
        ("  two:", "<<<<<<< HEAD\n  two:", 5, "merge conflict"),
    ],
)
def test_names_the_line_and_the_cause(write, refusal, old, new, line, cause):
    found = refusal(load_inventory, write(CLEAN.replace(old, new).encode()))
    assert any(each.startswith(f"lab.yaml:{line}: ") and cause in each for each in found.splitlines()), found


def test_a_legacy_code_page_is_not_guessed(write, refusal):
    assert refusal(load_inventory, write(CLEAN.encode("cp1252"))).startswith(
        "lab.yaml:2: byte 0xf6 is not UTF-8"
    )


LAUGHS = "x-0: &n0 [a]\n" + "".join(f"x-{n}: &n{n} [{f'*n{n - 1}, ' * 10}]\n" for n in range(1, 12))
CHAIN = "x-0: &n0 [a]\n" + "".join(f"x-{n}: &n{n} [*n{n - 1}]\n" for n in range(1, 2000))
EXCESSES = {
    "nesting": (b"[" * 100_000, "limit of 32 levels"),
    "nesting by alias": (CHAIN, "limit of 32 levels"),
    "aliases": (LAUGHS, "limit of 5,000,000 values"),
    "problems": ("devices:\n" + "".join(f"  d{n}:\n" for n in range(500)), "stopped after 100 problems"),
}


@pytest.mark.parametrize("excess", EXCESSES)
def test_limits(write, refusal, excess):
    content, message = EXCESSES[excess]
    assert message in refusal(load_inventory, write(content))


def test_limits_on_size_and_devices(write, refusal, monkeypatch):
    monkeypatch.setattr(limits, "DEVICES", 1)
    assert "lab.yaml:5: more devices than the limit" in refusal(load_inventory, write(CLEAN))
    assert "larger than the limit of 32 MiB" in refusal(load_inventory, "/dev/zero")


WORDS = st.text(
    st.characters(categories=("L", "N"), max_codepoint=0x24F) | st.sampled_from("._-#'\"{*&!"),
    min_size=1,
    max_size=8,
)


@SEEDED
@given(
    st.dictionaries(WORDS, st.dictionaries(WORDS, WORDS, max_size=2), max_size=4),
    st.sampled_from([True, False, None]),
)
def test_whatever_is_written_is_read(labels, flow):
    data = {"devices": {name: {"local": True, "labels": each} for name, each in labels.items()}}
    text = json.dumps(data) if flow is None else yaml.safe_dump(data, default_flow_style=flow)
    assert {device.name: device.labels for device in parse_inventory(text, Path("f")).devices} == labels


def _loads_or_locates(text):
    with contextlib.suppress(InputError):
        return all(device.origin.startswith("f:") for device in parse_inventory(text, Path("f")).devices)
    with pytest.raises(InputError) as caught:
        parse_inventory(text, Path("f"))
    return all(line.startswith("f:") for line in str(caught.value).splitlines())


@SEEDED
@given(
    st.integers(0, len(CLEAN)),
    st.integers(0, 5),
    st.text(" \t\n\r:-[]{}&*!|>'\"%@,?#<a1\x85\u2028", max_size=5),
)
def test_any_slip_of_the_hand_loads_or_is_located(start, length, typed):
    assert _loads_or_locates(CLEAN[:start] + typed + CLEAN[start + length :])


KEYS = st.sampled_from([*DeviceModel.model_fields, "host", "port", "jump", "kind", "name"])
VALUES = st.recursive(
    st.sampled_from([None, "", "1", "true", "a", "a:1", "[1:2]", "llvm", "'", "~x/y", "\0"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)


@SEEDED
@given(st.dictionaries(KEYS, VALUES, max_size=2), VALUES, st.sampled_from(["a", "a[1:2]"]))
def test_any_structure_loads_or_is_located(entry, defaults, name):
    assert _loads_or_locates(json.dumps({"devices": {name: {"ssh": "h"} | entry}, "defaults": defaults}))


@pytest.mark.parametrize("codec", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_a_mark_is_refused(tmp_path, codec):
    (tmp_path / "lab.yaml").write_bytes("devices: {here: {local: true}}".encode(codec))
    with pytest.raises(InputError, match="UTF-8"):
        load_inventory(tmp_path / "lab.yaml")
