import subprocess
import sys
from pathlib import Path

import pytest

from farm.config import load_inventory
from farm.core.lab.device import Backend, Device, Inventory, Local, RpcServer, Ssh, TrackerKey


@pytest.fixture
def devices(write):
    return lambda text: load_inventory(write(text)).devices


def test_each_kind_of_address_under_defaults(devices, tmp_path):
    key = Path.home() / ".ssh/lab"
    assert devices("""
        defaults:
          ssh: {user: bench, identity_file: ~/.ssh/lab}
        devices:
          workstation:
            local: true
          orin-1:
            ssh: root@orin-1.lab:2222
            backend: cuda
            pool: orin
          rock:
            ssh: {host: rock.lab, known_hosts: ./known_hosts, jump: "bastion, me@inner:23"}
          devkit:
            rpc: {host: devkit.lab, port: 9091, key: devkit}
            target: {kind: llvm, mtriple: aarch64-linux-gnu, num-cores: "4"}
          pi:
            tracker: {host: tracker.lab, key: rasp4b}
            target: raspberry-pi/4b-aarch64
    """) == (
        Device("workstation", Local()),
        Device("orin-1", Ssh("orin-1.lab", 2222, "root", key), Backend.CUDA, pool="orin"),
        Device(
            "rock",
            Ssh(
                "rock.lab",
                None,
                "bench",
                key,
                tmp_path / "known_hosts",
                (Ssh("bastion"), Ssh("inner", 23, "me")),
            ),
        ),
        Device(
            "devkit",
            RpcServer("devkit.lab", 9091, "devkit"),
            target={"kind": "llvm", "mtriple": "aarch64-linux-gnu", "num-cores": 4},
        ),
        Device("pi", TrackerKey("tracker.lab", 9190, "rasp4b"), target="raspberry-pi/4b-aarch64"),
    )


def test_the_file_is_the_argument_then_the_variable_then_the_default(write, monkeypatch, tmp_path):
    assert load_inventory() == Inventory((Device("local"),), None)
    for name in ("inventory", "variable", "argument"):
        write(f"devices: {{{name}: {{local: true}}}}", f"{name}.yaml")
    assert load_inventory().path == tmp_path / "inventory.yaml"
    monkeypatch.setenv("FARM_INVENTORY", "variable.yaml")
    assert load_inventory().devices[0].name == "variable"
    assert load_inventory("argument.yaml").devices[0].origin == "argument.yaml:1"


def test_a_missing_file_never_falls_back_to_this_machine(write, refusal, monkeypatch):
    write("devices:")
    monkeypatch.setenv("FARM_INVENTORY", "lab.yml")
    assert refusal(load_inventory) == 'lab.yml: no such file; did you mean "lab.yaml"?'
    assert "is a folder" in refusal(load_inventory, ".")


def test_defaults_merge_by_key_and_an_empty_value_cancels_one(devices):
    first, second = devices("""
        defaults: {local: true, pool: all, labels: {rack: a, room: 1}, env: {A: 1, B: 2}}
        devices:
          first: {labels: {rack: b}, env: {B: null, C: " 3 "}}
          second: {ssh: host, pool: null, labels: null}
    """)
    assert first == Device("first", pool="all", labels={"rack": "b", "room": "1"}, env={"A": "1", "C": " 3 "})
    assert second == Device(
        "second", Ssh("host"), labels={"rack": "a", "room": "1"}, env={"A": "1", "B": "2"}
    )


def test_names_and_labels_stay_as_typed(devices):
    found = devices("""
        defaults: {local: yes}
        devices:
          01: {labels: {version: 1.10, country: no, time: 12:30, day: 2024-01-02}, pool: 007}
          1.10:
          no:
          null:
    """)
    assert [device.name for device in found] == ["01", "1.10", "no", "null"]
    assert found[0].labels == {"version": "1.10", "country": "no", "time": "12:30", "day": "2024-01-02"}
    assert found[0].pool == "007"


@pytest.mark.parametrize(
    ("line", "key", "value"),
    [
        ("backend: CUDA", "backend", Backend.CUDA),
        ("backend: ' OpenCL '", "backend", Backend.OPENCL),
        ("backend: nvidia", "backend", Backend.CUDA),
        ("backend: Mali", "backend", Backend.OPENCL),
        ("backend: x86", "backend", Backend.CPU),
        ("target: opencl -device=mali", "backend", Backend.OPENCL),
        ("threads: '08'", "threads", 8),
        ("enabled: No", "enabled", False),
        ("exclusive: 'off'", "exclusive", False),
        ("cores: 4-7", "cores", (4, 5, 6, 7)),
        ("cores: 0", "cores", (0,)),
        ("cores: 0, 2 - 3", "cores", (0, 2, 3)),
        ("cores: [6, 0-1]", "cores", (0, 1, 6)),
        ("cores: [4.0, 5.0]", "cores", (4, 5)),
        ("cores: BIG", "cores", "big"),
        ("arch: arm64", "arch", "aarch64"),
        ("env: [A=b=c]", "env", {"A": "b=c"}),
        ("workdir: a b/$(c)/../'d'", "workdir", "a b/$(c)/../'d'"),
        ("power_cycle: [pdu, port 3]", "power_cycle", "pdu 'port 3'"),
        ("arch: aarch64\n    emulator: qemu -L '/a b'", "emulator", ("qemu", "-L", "/a b")),
    ],
)
def test_values_as_people_write_them(devices, line, key, value):
    (device,) = devices(f"devices:\n  a:\n    ssh: host\n    {line}\n")
    assert getattr(device, key) == value


def test_paths_on_this_machine_are_relative_to_the_file(write, tmp_path):
    name = write("devices: {a: {local: true, workdir: work, runtime_dir: ~/tvm}}", "größe/lab.yaml")
    (device,) = load_inventory(name).devices
    assert (device.workdir, device.runtime_dir) == (str(tmp_path / "größe/work"), "~/tvm")


def test_all_problems_are_reported_at_once(write, refusal):
    name = write("""
        default: {}
        devices:
          orin-1:
            ssh: {host: orin, prot: 22}
            bakend: cuda
          b: {local: true, ssh: host}
          c: {backend: cuda}
          d: {ssh: "host:99999", threads: 0, enabled: maybe}
          e f: {local: true}
          g: {local: true, backend: vulkan}
    """)
    assert refusal(load_inventory, name).splitlines() == [
        'lab.yaml:1: unknown section "default"; did you mean "defaults"?',
        'lab.yaml:4: device "orin-1": ssh: unknown key "prot"; did you mean "port"?',
        'lab.yaml:5: device "orin-1": unknown key "bakend"; did you mean "backend"?',
        'lab.yaml:6: device "b": has both local and ssh; keep exactly one',
        'lab.yaml:7: device "c": has no address; '
        'add one of "local: true", "ssh: user@host", "rpc" or "tracker"',
        'lab.yaml:8: device "d": ssh: the port in "host:99999" must be a number from 1 to 65535',
        'lab.yaml:8: device "d": threads: must be at least 1, not 0',
        'lab.yaml:8: device "d": enabled: expected true or false, not "maybe"',
        'lab.yaml:9: device "e f": a tracker key holds no colon or white space; write "e-f"',
        'lab.yaml:10: device "g": backend: unknown backend "vulkan"; choose from cpu, cuda, opencl',
    ]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{rpc: host}", "add a target"),
        ("{tracker: host, target: llvm}", '"key" is missing'),
        ("{ssh: {user: me}}", '"host" is missing'),
        ("{ssh: {host: 'a:1', port: 2}}", "given twice"),
        ("{ssh: {host: a, jump: [{hots: b}]}}", 'ssh.jump: unknown key "hots"; did you mean "host"?'),
        ("{local: false}", "has no address"),
        ("{local: true, emulator: qemu-aarch64}", "arch: aarch64"),
        ("{local: true, backend: cuda, target: llvm}", 'cannot run a target of kind "llvm"'),
        ("{local: true, pool: other}", "also the name of the device on line 2"),
        ("{local: true, cores: 7-4}", "must run upwards"),
        ("{local: true, cores: 0-999999999}", "stay below"),
        ("{local: true, cores: []}", "expected numbers"),
        ("{local: true, threads: 1.5}", "expected a whole number"),
        ("{local: true, env: {A B: c}}", "not a variable's name"),
        ('{local: true, env: {A: "\\0"}}', "NUL"),
        ("{local: true, labels: {rack=a}}", 'write "name: value"'),
        ("{local: true, labels: {rack: [a]}}", "labels.rack: expected text, not a list"),
        ("me@host", 'did you mean "{ssh: me@host}"?'),
    ],
)
def test_a_bad_device(write, refusal, entry, message):
    found = refusal(load_inventory, write(f"devices:\n  other: {{local: true}}\n  a: {entry}\n"))
    assert found.startswith('lab.yaml:3: device "a": ')
    assert message in found


def test_a_mistake_in_defaults_is_reported_once(write, refusal):
    name = write("defaults: {local: true, treads: 2}\ndevices: [a, b, c]")
    assert (
        refusal(load_inventory, name) == 'lab.yaml:1: defaults: unknown key "treads"; did you mean "threads"?'
    )


@pytest.mark.parametrize(
    "listing",
    ["- name: a\n- name: ' a'", "  a-[1:2]:\n  a-2:", "  caf\u00e9:\n  cafe\u0301:", "  a:\n  'a ':"],
)
def test_no_device_is_lost_to_a_repeated_name(write, refusal, listing):
    found = refusal(load_inventory, write(f"defaults: {{local: true}}\ndevices:\n{listing}\n"))
    assert found.startswith("lab.yaml:4: ")
    assert "first on line 3" in found


def test_ranges_count_in_step(devices):
    found = devices("""
        defaults: {ssh: {user: me}}
        devices:
          pi-[09:10]:
          gpu[0:1]:
            ssh: 10.0.0.[7:8]
            index: [0:1]
    """)
    assert [(d.name, d.address, d.index) for d in found] == [
        ("pi-09", Ssh("pi-09", user="me"), 0),
        ("pi-10", Ssh("pi-10", user="me"), 0),
        ("gpu0", Ssh("10.0.0.7", user="me"), 0),
        ("gpu1", Ssh("10.0.0.8", user="me"), 1),
    ]


@pytest.mark.parametrize(
    ("name", "host", "message"),
    [
        ("pi-[3:1]", "a", "write [1:3]"),
        ("pi-[1-3]", "a", "pi-[01:16]"),
        ("pi-[1:3]", "a[1:2]", "has 2 numbers, but the name's has 3"),
        ("pi", "a[1:2]", "in the device's name"),
        ("pi-[1:99999999999]", "a", "limit of 100,000 devices"),
        ("pi-[1:50]", "a b", "not an SSH login"),
    ],
)
def test_a_bad_range_is_one_problem(write, refusal, name, host, message):
    (line,) = refusal(load_inventory, write(f"devices:\n  {name}:\n    ssh: {host}\n")).splitlines()
    assert message in line


def test_ten_thousand_devices(devices):
    found = devices("devices:\n" + "".join(f"  d{n}: {{ssh: h{n}}}\n" for n in range(10_000)))
    assert (len(found), found[-1].origin) == (10_000, "lab.yaml:10001")


def test_nothing_heavy_is_imported():
    code = "import sys, farm.config, farm.devices.snapshot; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"tvm", "ray", "numpy", "asyncssh"} & set(loaded.split())
