"""The commands that need no standing farm, each a real process."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import onnx.parser
import psutil
import pytest

from tests.support import lab, namespace
from tests.support.lab import SMALL_MATMUL, cli, cli_json, gone, kernel, until, write
from tests.support.programs import need
from tests.support.sshd import Sshd, free_port


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FARM_INVENTORY", raising=False)


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["devices"], ["runs"]])
def test_quick_commands_import_neither_tvm_nor_ray(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "farm", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and not imported & {"tvm", "ray", "numpy", "asyncssh", "scipy"}


def test_devices_lists_the_file_without_contacting_anything(tmp_path):
    write(
        "inventory.yaml", devices={"pi": {"ssh": f"u@127.0.0.1:{free_port()}", "labels": {"rack": "[red]"}}}
    )
    (listed,) = cli_json("devices")["devices"]
    assert (listed["name"], listed["backend"], listed["state"]) == ("pi", "cpu", "unknown")
    assert "rack=[red]" in cli("devices").stdout and "emulated" not in cli("devices").stdout
    write("inventory.yaml", devices={"arm": {"local": True, "arch": "aarch64", "emulator": "qemu-aarch64"}})
    assert "(emulated)" in cli("devices").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "resnet81"], 'did you mean "resnet18"'),
        (["run", "-d", "locla"], 'did you mean "local"'),
        (["run", "--schedule", "fast"], "naive"),
        (["run", "--timeout", "nan"], "no length of time"),
        (["run", "-i", "absent.yaml"], "absent.yaml"),
        (["serve", "--listen", "nowhere"], "HOST:PORT"),
        (["run", "matmul", "--shape", "n=1"], "for model files"),
        (["run", "--shape", "8"], "NAME=SIZE"),
        (["run", "--shape", "n=9..8"], "runs backwards"),
        (["add", "pi", "--set", "rpc=127.0.0.1:1", "--set", "rpc.key=k"], "both whole and in parts"),
        (["run", "--timeout", "400d"], "too long"),
        (["run", "--max-wait", "5h"], "4 hours"),
        (["resume"], "no run"),
        (["run", "--precision", "int8"], "for int8, use --compute"),
        (["run", "--precision", "101"], "from 0 to 100"),
        (["run", "."], "is a folder; name a model file"),
        (["explain", "matmul", "-t", "mali"], "opencl -device=mali"),
        (["explain", "matmul", "-t", "llvm -mtriple=x86_64-linux-gnu -mcpu=cortex-a76"], "mtriple aarch64"),
        (["probe", "--from", "absent"], "absent"),
    ],
)
def test_bad_input_exits_2_and_names_the_cause(arguments, message):
    done = cli(*arguments, status=2)
    assert message in done.stderr and not done.stdout


def test_a_capture_probes_as_its_device_does(sshd):
    write("inventory.yaml", devices={"board": sshd.entry()})
    (live,) = cli_json("probe", "--capture", "saved")["devices"]
    (saved,) = cli_json("probe", "--from", "saved")["devices"]
    assert (saved["target"], saved["cores"]) == (live["target"], live["cores"])
    assert live["cores"] and live["telemetry"]["memory_total_bytes"] == psutil.virtual_memory().total


def test_add_asks_about_the_key_and_keeps_comments(sshd, tmp_path):
    inventory = tmp_path / "inventory.yaml"
    inventory.write_text(before := "# Our lab\ndevices:\n  here: {local: true}  # the desk\n")
    address = sshd.address
    add = ["add", "board", f"{address.user}@127.0.0.1:{address.port}", "--identity-file", sshd.key]
    add += ["--known-hosts", tmp_path / "known"]
    declined = subprocess.run(lab.command(*add), input="n\n", capture_output=True, text=True)
    assert declined.returncode == 1 and "SHA256:" in declined.stderr and inventory.read_text() == before
    assert "--yes" in cli(*add, status=2).stderr
    subprocess.run(lab.command(*add), input="y\n", text=True, check=True)
    assert inventory.read_text().startswith(before)
    assert [device["error"] for device in cli_json("probe")["devices"]] == [None, None]


def test_explain_needs_no_hardware_and_marks_what_is_unscheduled():
    output = cli(
        "explain",
        "matmul",
        "-s",
        "naive",
        "-t",
        "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a76",
        "--source",
    )
    assert "!! UNSCHEDULED" in output.stdout and re.search(r"\bfm(add|ul|la)\b", output.stdout)
    general, mali = cli_json("explain", "conv2d", "-t", "opencl", "-t", "opencl -device=mali")["explanations"]
    assert general["passes"] and general["kernels"][0]["rule"] != mali["kernels"][0]["rule"]


@pytest.mark.parametrize(
    "ending",
    ["ctrl-c", *(pytest.param(each, marks=pytest.mark.faults) for each in ("command", "farm", "both"))],
)
def test_a_run_that_is_cut_off_keeps_its_results_leaves_nothing_and_resumes(tmp_path, ending):
    pids = tmp_path / "pids"
    write(
        "inventory.yaml",
        devices={"here": {"local": True, "workdir": str(tmp_path), "env": {"PID_FILE": str(pids)}}},
    )
    suite = write("suite.yaml", workloads={"first": kernel("nothing"), "second": kernel("hang")})
    command = lab.command("run", suite, "--processes", "1", "--timeout", "4", "--json")
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as run:
        until(lambda: pids.exists() and pids.read_text(), 120)
        (private_farm,), processes = run.children(), run.children(recursive=True)
        assert not any("/ray/" in mapped.path for mapped in run.memory_maps())
        token = Path(next(p for p in processes if p.name() == "raylet").environ()["RAY_AUTH_TOKEN_PATH"])
        assert [path.stat().st_mode & 0o777 for path in (token, token.parent)] == [0o600, 0o700]
        if ending == "ctrl-c":
            os.killpg(run.pid, signal.SIGINT)  # As a terminal does.
            printed = json.loads(run.communicate(timeout=60)[0])
            assert (run.returncode, [r["status"] for r in printed["results"]]) == (130, ["ok", "cancelled"])
        for victim in {"command": [run], "farm": [private_farm], "both": [private_farm, run]}.get(ending, ()):
            victim.kill()
    until(lambda: all(gone(process.pid) for process in processes), 30)
    if ending != "ctrl-c":
        kept = cli_json("show")["results"][0]
        first, second = cli_json("resume", status=1)["results"]
        assert first == kept and second["status"] == "timeout"


def test_bad_input_is_refused_before_ray_starts(tmp_path):
    header = '<ir_version: 8, opset_import: ["": 17]> m (float[n, k] x) => (float[n, k] y)'
    onnx.save(onnx.parser.parse_model(f"{header} {{ y = Relu(x) }}"), "model.onnx")
    trace = [need("strace", "strace"), "-f", "--seccomp-bpf", "-e", "trace=execve", "-o", "calls"]
    done = subprocess.run([*trace, *lab.command("run", "model.onnx")], capture_output=True, text=True)
    assert (done.returncode, "--shape" in done.stderr) == (2, True), done.stderr
    started = (tmp_path / "calls").read_text()
    assert "private_serve" in started and "gcs_server" not in started


def test_a_whole_run_binds_and_contacts_only_loopback(tmp_path):
    """With none of the settings that keep Ray and onnxruntime quiet, which the farm must make itself."""
    bare = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "ORT_"))}
    bare["HOME"] = str(tmp_path)
    trace = [
        need("strace", "strace"),
        "-f",
        "--seccomp-bpf",
        "-e",
        "trace=bind,connect,sendto,sendmsg",
        "-s",
        "0",
    ]
    # An ONNX file that is new to the cache, so that onnxruntime runs.
    from onnx import TensorProto, helper, save

    tensors = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 8])] for name in "xy"]
    graph = helper.make_graph(
        [helper.make_node("Relu", ["x"], ["y"])], f"net{free_port()}{tmp_path}", *tensors
    )
    save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)]), "model.onnx")
    with namespace.joined() as (near, far), Sshd(tmp_path / "sshd", prefix=near.prefix) as board:
        # A default route, to a peer that forwards nothing: Ray then has an outside address to pick.
        near.run(f"{near.prefix[0]} route add default via {far.host}")
        write("inventory.yaml", devices={"board": board.entry()})
        suite = write("suite.yaml", workloads={"mm": SMALL_MATMUL})
        command = lab.command("run", "model.onnx", suite, "--processes", "2")
        done = subprocess.run(
            [*near.prefix, *trace, "-o", "calls", *command], env=bare, capture_output=True, text=True
        )
    assert done.returncode == 0, done.stdout + done.stderr
    calls = re.findall(
        r'(\w+)\(\d+, .*?(?:inet_addr\(|AF_INET6, )"([^"]+)"', (tmp_path / "calls").read_text()
    )
    assert {call for call, _ in calls} >= {"bind", "connect"}
    assert {address for _, address in calls} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
