import os
import subprocess

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from farm.core.errors import InputError
from farm.core.lab.device import Device
from farm.devices import cpu, snapshot, telemetry
from tests.support.programs import need

SHELLS = {"dash": [], "busybox": ["sh"], "bash": ["--posix"]}
SMALL = {"proc/cpuinfo": "processor : 0\n", "uname.txt": "Linux aarch64\n"}


@pytest.fixture(params=SHELLS)
def run(request, tmp_path):
    """Runs a script as a device would, with tmp_path/bin first on its PATH."""
    shell = [need(request.param, request.param), *SHELLS[request.param]]

    def run(script):
        environment = {"PATH": f"{tmp_path / 'bin'}:{os.defpath}"}
        done = subprocess.run(shell, input=script.encode(), capture_output=True, env=environment, timeout=60)
        assert (done.returncode, done.stderr) == (0, b"")
        return snapshot.parse(done.stdout)

    return run


def install(tmp_path, name, body):
    program = tmp_path / "bin" / name
    program.parent.mkdir(exist_ok=True)
    program.write_text(f"#!/bin/sh\n{body}\n")
    program.chmod(0o755)


def test_probes_this_machine(run):
    found = run(snapshot.probe_script())
    facts = cpu.identify(found, Device("here"))
    assert facts.platform.arch == os.uname().machine
    assert set(facts.cores) <= os.sched_getaffinity(0)
    assert facts.memory_bytes == psutil.virtual_memory().total
    assert len(facts.machine) == 36
    assert telemetry.read(found, Device("here")).cpu_busy_seconds > 0


def test_a_command_gets_no_input_and_its_output_is_kept(run, tmp_path):
    install(tmp_path, "vcgencmd", 'cat; echo "noise" >&2; echo "throttled=0x0"')
    install(tmp_path, "nvidia-smi", "printf 'a\\\\n %%s\\nb\\n'; exit 15")
    found = run(snapshot.poll_script(str(tmp_path), limit_seconds=50))
    assert found == {"vcgencmd.txt": "throttled=0x0\n", "nvidia-smi.csv": "a\\n %s\nb\n"}


def test_a_hanging_command_is_ended_with_its_children(run, tmp_path):
    pids = tmp_path / "pids"
    install(tmp_path, "vcgencmd", f"trap '' TERM HUP; sleep 600 & echo $$ $! > '{pids}'; wait")
    install(tmp_path, "nvidia-smi", "echo answer")
    snapshot.save({"proc/loadavg": "0.5 0.4\n"}, tmp_path)

    found = run(snapshot.poll_script(str(tmp_path), limit_seconds=1))

    assert found == {"proc/loadavg": "0.5 0.4\n", "nvidia-smi.csv": "answer\n"}
    assert not [pid for pid in map(int, pids.read_text().split()) if not ends(pid)]


def ends(pid):
    """A killed process takes a moment to go, and stays a zombie where nothing reaps orphans."""
    try:
        process = psutil.Process(pid)
        for _ in range(500):
            if process.status() == psutil.STATUS_ZOMBIE or psutil.wait_procs([process], 0.02)[0]:
                return True
    except psutil.NoSuchProcess:
        return True
    return False


def test_odd_files_are_read_as_text_or_left_out(run, tmp_path):
    root = tmp_path / "it's $(here)"
    zone = "sys/class/thermal/thermal_zone0"
    snapshot.save({f"{zone}/type": "a\\n %s $(b) *", "proc/uptime": ""}, root)
    (root / zone / "temp").mkdir()
    assert run(snapshot.poll_script(str(root))) == {f"{zone}/type": "a\\n %s $(b) *\n"}


def test_a_logins_chatter_and_a_cut_record_are_ignored():
    output = b"Welcome\x1ex\n\xff\x1efarm-snapshot\n\x1ea\n1\n\x1e../b\n2\n\x1e/c\n3\n\x1ed\n45"
    assert snapshot.parse(output) == {"a": "1\n"}
    assert snapshot.parse(output + b"6\n\x1e\nGoodbye\n") == {"a": "1\n", "d": "456\n"}
    assert snapshot.parse(b"This account is not available.\n") == {}


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(
    st.lists(st.sampled_from([b"\x1e", b"\n", b"/", b"..", b"a", b"\0", b"\xff", b"\nx\n\x1e"]), max_size=12)
)
def test_any_output_gives_only_paths_inside(pieces):
    for path in snapshot.parse(b"\x1efarm-snapshot\n\x1e" + b"".join(pieces)):
        assert os.path.normpath(f"/capture/{path}") == f"/capture/{path}"


def test_a_capture_replaces_the_one_before_and_nothing_else(tmp_path):
    (tmp_path / "notes.md").write_text("mine")
    snapshot.save({**SMALL, "sys/class/powercap/intel-rapl:0/name": "größe\n"}, tmp_path)
    assert snapshot.load(tmp_path) == {**SMALL, "sys/class/powercap/intel-rapl:0/name": "größe\n"}
    snapshot.save(SMALL, tmp_path)
    assert snapshot.load(tmp_path) == SMALL
    assert (tmp_path / "notes.md").read_text() == "mine"


@pytest.mark.parametrize("path", ["../outside/x", "{outside}/x", "link/x"])
def test_a_capture_stays_in_its_folder(tmp_path, path):
    outside, folder = tmp_path / "outside", tmp_path / "capture"
    outside.mkdir()
    folder.mkdir()
    (folder / "link").symlink_to(outside)
    with pytest.raises(InputError, match="outside this folder"):
        snapshot.save({path.format(outside=outside): "x"}, folder)
    assert not list(outside.iterdir())


def test_a_copy_of_sys_keeps_its_links(tmp_path):
    snapshot.save({**SMALL, "sys/devices/virtual/zone/temp": "41000"}, tmp_path)
    (tmp_path / "sys/class/thermal").mkdir(parents=True)
    (tmp_path / "sys/class/thermal/thermal_zone0").symlink_to("../../devices/virtual/zone")
    (tmp_path / "sys/devices/virtual/zone/subsystem").symlink_to("../../../class/thermal")
    assert telemetry.read(snapshot.load(tmp_path), Device("d")).temperature_celsius == {"thermal_zone0": 41}


@pytest.mark.parametrize("missing", SMALL)
def test_an_incomplete_capture_says_what_it_lacks(tmp_path, missing):
    snapshot.save({path: text for path, text in SMALL.items() if path != missing}, tmp_path)
    with pytest.raises(InputError, match=f"has no {missing}"):
        snapshot.load(tmp_path)
