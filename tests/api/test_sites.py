"""Two Ray nodes, each in a network namespace, with a device that only the far one can reach."""

import contextlib
import json
import os
import secrets
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

import farm
from tests.support import lab, namespace
from tests.support.lab import SMALL_MATMUL, cli, kernel, until, write
from tests.support.sshd import Sshd


@contextlib.contextmanager
def node(side, env, log, *arguments):
    with log.open("w") as file:
        process = psutil.Popen(
            [*side.prefix, *lab.command("node", *arguments)], env=env, stdout=file, stderr=file
        )

    def kill():
        with contextlib.suppress(psutil.Error):
            for one in (process, *process.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    one.kill()
        process.wait()

    try:
        until(lambda: "Ray runtime started" in log.read_text() or process.poll() is not None, 120)
        assert process.poll() is None, log.read_text()
        yield kill
    finally:
        kill()


@pytest.mark.faults
def test_a_site_gets_its_artifacts_through_ray_and_its_loss_costs_only_its_devices(tmp_path):
    (tmp_path / "token").write_text(secrets.token_hex(32))
    # The far node shares only the cross compiler's work, which saves building the agent again.
    (far_cache := tmp_path / "far-cache").mkdir()
    lab.kernel_library()
    for kept in ("native", "zig"):
        (far_cache / kept).symlink_to(Path(os.environ["FARM_CACHE"], kept))
    with contextlib.ExitStack() as stack:
        near, far = stack.enter_context(namespace.joined())
        ray_folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True))
        env = os.environ | {"RAY_AUTH_TOKEN_PATH": str(tmp_path / "token"), "RAY_TMPDIR": ray_folder}
        far_env = env | {"FARM_CACHE": str(far_cache), "FARM_HOME": str(tmp_path / "far-home")}
        head = f"{near.host}:6379"
        stack.enter_context(node(near, env, tmp_path / "near.log", head))
        kill_far = stack.enter_context(
            node(far, far_env, tmp_path / "far.log", head, "--join-from", far.host, "--site", "lab")
        )
        board = stack.enter_context(Sshd(tmp_path / "sshd", prefix=far.prefix))
        devices = {"here": {"local": True, "workdir": str(tmp_path)}, "board": board.entry(site="lab")}
        inventory = write(tmp_path / "lab.yaml", devices=devices)
        suite = write(tmp_path / "suite.yaml", workloads={"mm": SMALL_MATMUL, "second": kernel("second")})
        command = lab.command("run", "-i", inventory, suite, "--address", head, "--processes", "1", "--json")
        with subprocess.Popen(
            [*near.prefix, *command, "--reconnect", "1"],
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        ) as run:
            assert any("board mm" in line for line in run.stderr)
            kill_far()
            results = json.loads(run.communicate(timeout=300)[0])["results"]
    assert [r["status"] for r in results] == ["ok", "ok", "ok", "unreachable"], results[-1]["error"]
    assert results[2]["verified"] and list(far_cache.glob("received/*/expected.npz"))
    assert not (far_cache / "artifacts").exists()
    assert '"site:lab"' in results[-1]["error"]


def test_a_site_without_a_cluster_and_a_cluster_that_is_not_there_are_bad_input(tmp_path):
    inventory = write(tmp_path / "lab.yaml", devices={"board": {"local": True, "site": "lab"}})
    with farm.connect(inventory) as fleet, pytest.raises(farm.InputError, match="--address"):
        fleet.run("matmul")
    assert "no Ray cluster answers" in cli("run", "--address", "127.0.0.1:1", status=2).stderr
