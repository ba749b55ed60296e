"""Logins, shells and file systems as small boards have them."""

import asyncio
import os
import shutil
import subprocess
from dataclasses import replace

import pytest

from farm.core.errors import Unreachable
from farm.core.lab.device import Device
from farm.core.runs.bundle import Bundle
from farm.devices import install
from farm.devices.console import Console
from farm.devices.managed import open_transport
from farm.toolchain import runtime
from tests.support import lab
from tests.support.bench import Bench
from tests.support.dropbear import Dropbear
from tests.support.programs import lacking, need
from tests.support.sshd import Sshd


def installed(device):
    async def run():
        transport = await open_transport(device)
        try:
            return await install.install(Console(transport), device)
        finally:
            await transport.close()

    return asyncio.run(run())


def test_dropbear_keeps_a_login_whose_commands_end_while_others_start(tmp_path):
    async def upload_often(address):
        transport = await open_transport(Device("board", address))
        try:
            for _ in range(50):
                await Console(transport).feed(f"cat >>{tmp_path}/received", [b"x"], 30)
        finally:
            await transport.close()

    with Dropbear(tmp_path / "dropbear") as server:
        asyncio.run(upload_often(server.address))
        assert ((tmp_path / "received").read_text(), server.logins()) == ("x" * 50, 1)


@pytest.mark.slow
def test_dropbear_sees_one_login_for_each_device_of_a_run(tmp_path):
    with Dropbear(tmp_path / "dropbear") as server:
        devices = {f"d{n}": server.entry(exclusive=False, workdir=f"~/d{n}") for n in range(8)}
        inventory = lab.write(tmp_path / "lab.yaml", devices=devices)
        suite = lab.write(
            tmp_path / "suite.yaml", workloads={"mm": lab.SMALL_MATMUL | {"m": [*range(1, 17)]}}
        )
        results = lab.cli_json("run", suite, "-i", inventory, "--processes", 1)["results"]
        assert (len(results), server.logins()) == (8 * 16, 8)


@pytest.mark.parametrize("line", ["exec {zsh}", "read -t 1 a", "read a; read b"])
def test_a_bashrc_that_starts_another_shell_or_reads_input_serves_leases(tmp_path, line):
    (tmp_path / "bashrc").write_text(line.format(zsh=need("zsh", "zsh")))
    login = f'BASH_ENV={tmp_path}/bashrc {shutil.which("bash")} -c "$SSH_ORIGINAL_COMMAND"'
    with (
        Sshd(tmp_path / "sshd", f"ForceCommand {login}") as server,
        Bench(Device("board", server.address)) as bench,
        bench.lease("board"),
    ):
        assert list(bench.group.events) == ["board: starting -> idle: its check passed"]


def test_start_up_files_that_never_reach_sh_are_named(tmp_path):
    with (
        Sshd(tmp_path / "sshd", "ForceCommand exit 1") as server,
        pytest.raises(Unreachable, match=r"^login: cannot run sh.*~/.bashrc"),
    ):
        installed(Device("board", server.address))


def test_a_workdir_that_is_removed_is_made_again_for_the_next_lease(tmp_path):
    with Bench(Device("board", workdir=str(tmp_path / "work"))) as bench:
        bench.wait_for("board", "idle")
        shutil.rmtree(tmp_path / "work")
        with bench.lease("board"):
            assert list((tmp_path / "work/runtimes").glob("*/farm-agent"))


def test_a_noexec_workdir_is_named(tmp_path):
    if os.geteuid() != 0 or subprocess.run(["unshare", "--mount", "true"]).returncode:
        lacking("a noexec mount needs root, for a mount namespace")
    (tmp_path / "work").mkdir()
    mount = f'mount -t tmpfs -o noexec none {tmp_path}/work && exec "$@"'
    with (
        Sshd(tmp_path / "sshd", prefix=["unshare", "--mount", "sh", "-c", mount, "sh"]) as server,
        pytest.raises(Unreachable, match=r"^runtime: .*noexec mount; set workdir"),
    ):
        installed(Device("board", server.address, workdir=str(tmp_path / "work")))


def test_a_system_without_glibcs_loader_is_named(tmp_path, monkeypatch):
    """As musl's is. This machine lacks the loader of an agent whose path to it is misspelt."""
    real = runtime.runtime(os.uname().machine, Device("board").backend, False)
    agent = tmp_path / runtime.AGENT
    agent.write_bytes(real.sources[runtime.AGENT].read_bytes().replace(b"/ld-linux", b"/no-linux"))
    monkeypatch.setattr(
        runtime, "runtime", lambda *_: replace(real, bundle=Bundle.of([agent]), sources={agent.name: agent})
    )
    with pytest.raises(Unreachable, match=r"^runtime: .*needs glibc.*musl"):
        installed(Device("board", workdir=str(tmp_path / "work")))
