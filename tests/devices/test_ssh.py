import asyncio
import getpass
import shutil
import subprocess
from dataclasses import replace

import pytest

import farm
from farm.core.errors import Unreachable
from farm.core.lab.device import Device, Ssh
from farm.devices.console import Console
from farm.devices.ssh import SshTransport
from tests.support.bench import Bench
from tests.support.lab import until
from tests.support.programs import need
from tests.support.sshd import Sshd, free_port, make_key


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (tmp_path / "user/.ssh").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    return tmp_path / "user"


def remote_home(address):
    async def ask():
        transport = await SshTransport.open(address)
        try:
            return (await Console(transport).run('printf %s "$HOME"')).decode()
        finally:
            await transport.close()

    return asyncio.run(ask())


def fingerprint(key):
    return subprocess.check_output(["ssh-keygen", "-lf", key], text=True).split()[1]


def test_each_failure_names_its_step(sshd, tmp_path):
    cases = {
        "connect: .*refused": replace(sshd.address, port=free_port()),
        "login: .*ssh-copy-id": replace(sshd.address, identity_file=make_key(tmp_path / "other")),
        "login: .*encrypted.*ssh-add": replace(
            sshd.address, identity_file=make_key(tmp_path / "locked", "secret")
        ),
        "login: cannot read .*absent": replace(sshd.address, identity_file=tmp_path / "absent"),
        "login: .*no private key": replace(sshd.address, identity_file=sshd.known_hosts),
    }
    for message, address in cases.items():
        with pytest.raises(Unreachable, match=f"^{message}"):
            remote_home(address)


def test_a_name_that_does_not_resolve_is_the_first_step(sshd, monkeypatch):
    import socket

    def unknown(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)  # No query may leave this machine.
    with pytest.raises(Unreachable, match=r"^name: cannot resolve localhost"):
        remote_home(replace(sshd.address, host="localhost"))


def test_an_unknown_key_is_refused_until_it_is_approved(sshd, home):
    (home / ".ssh/config").write_text("StrictHostKeyChecking no\nUserKnownHostsFile none\n")
    address = replace(sshd.address, known_hosts=None)
    farm.approve_host_keys([address], lambda key: False)
    with pytest.raises(Unreachable, match=r"^host key: .* is not in") as refused:
        remote_home(address)
    assert fingerprint(sshd.host_key) in str(refused.value)
    farm.approve_host_keys([address], lambda key: key.fingerprint == fingerprint(sshd.host_key))
    assert remote_home(address) == str(sshd.home)


def test_a_changed_key_is_refused_with_the_fix_and_never_offered(sshd, tmp_path):
    known = tmp_path / "known"
    known.write_text(f"[127.0.0.1]:{sshd.port} {make_key(tmp_path / 'old').with_suffix('.pub').read_text()}")
    address = replace(sshd.address, known_hosts=known)
    farm.approve_host_keys([address], lambda key: True)
    with pytest.raises(Unreachable, match=r"^host key: .*has changed.*ssh-keygen -R") as refused:
        remote_home(address)
    assert fingerprint(sshd.host_key) in str(refused.value)


def test_an_alias_with_include_and_proxy_jump(sshd, home, tmp_path):
    with Sshd(tmp_path / "inner") as inner:
        (home / ".ssh/known_hosts").write_text(sshd.known_hosts.read_text() + inner.known_hosts.read_text())
        (home / ".ssh/config").write_text("Include lab.conf\n")
        (home / ".ssh/lab.conf").write_text(
            f"Host bastion\n HostName 127.0.0.1\n Port {sshd.port}\n IdentityFile {sshd.key}\n"
            f"Host board\n HostName 127.0.0.1\n Port {inner.port}\n IdentityFile {inner.key}\n"
            f" ProxyJump bastion\nHost *\n User {getpass.getuser()}\n"
        )
        jumps_before = (sshd.folder / "sshd.log").read_text().count("Accepted publickey")
        assert remote_home(Ssh("board")) == str(inner.home)
        assert (sshd.folder / "sshd.log").read_text().count("Accepted publickey") == jumps_before + 1


@pytest.fixture
def agent(tmp_path, monkeypatch):
    """Adds keys to a running ssh-agent."""
    monkeypatch.setenv("SSH_AUTH_SOCK", str(tmp_path / "agent"))
    with subprocess.Popen([need("ssh-agent", "openssh-client"), "-D", "-a", tmp_path / "agent"]) as process:
        until((tmp_path / "agent").exists)
        yield lambda *keys: subprocess.run(["ssh-add", "-q", *keys], check=True)
        process.terminate()


def test_a_key_in_an_agent_logs_in(sshd, tmp_path, agent):
    agent(sshd.key)
    locked = make_key(tmp_path / "locked", "secret")
    assert remote_home(replace(sshd.address, identity_file=locked)) == str(sshd.home)


def test_an_agents_other_keys_do_not_use_up_the_servers_tries(sshd, tmp_path, agent):
    agent(*(make_key(tmp_path / f"other{n}") for n in range(7)), sshd.key)
    locked = make_key(tmp_path / "locked", "secret")
    shutil.copy(f"{sshd.key}.pub", f"{locked}.pub")
    for key in (sshd.key, locked):
        assert remote_home(replace(sshd.address, identity_file=key)) == str(sshd.home)
    with pytest.raises(Unreachable, match=r"^login: .*too many keys. Set `identity_file`"):
        remote_home(replace(sshd.address, identity_file=None))


def test_devices_with_one_refused_login_try_it_once(tmp_path):
    with Sshd(tmp_path / "sshd", "LogLevel VERBOSE") as server:
        for _ in range(5):
            with pytest.raises(Unreachable, match=r"^login: .*refused"):
                remote_home(replace(server.address, identity_file=server.host_key))
        assert (server.folder / "sshd.log").read_text().count("Connection from") == 1


def test_only_the_silence_of_the_last_hop_says_that_a_device_is_dead(sshd):
    off = replace(sshd.address, port=free_port())
    for address, may_be_up in [
        (off, False),
        (replace(off, jump=(sshd.address,)), False),
        (replace(sshd.address, jump=(off,)), True),
    ]:
        with pytest.raises(Unreachable, match=r"^connect: ") as failure:
            remote_home(address)
        assert failure.value.may_be_up is may_be_up


@pytest.mark.parametrize(
    "condition", ["localnetwork 192.0.2.0/24", "version OpenSSH_10*", "sessiontype shell", "command scp*"]
)
def test_what_openssh_accepts_in_its_files_is_accepted(sshd, home, condition):
    (home / ".ssh/config").write_text(f"Match {condition}\n Port 9\n")
    (home / ".ssh/known_hosts").write_text(f"half-a-line\n@odd x y\n{sshd.known_hosts.read_text()}")
    assert remote_home(replace(sshd.address, known_hosts=None)) == str(sshd.home)


def test_a_login_that_prints_and_is_not_bash_serves_leases(tmp_path):
    (tmp_path / "login").write_text(
        'echo Welcome; printf "no newline"; echo motd >&2\n'
        f'exec {need("tcsh", "tcsh")} -f -c "$SSH_ORIGINAL_COMMAND"'
    )
    with Sshd(tmp_path / "sshd", f"ForceCommand sh {tmp_path / 'login'}") as server:
        device = Device("odd", server.address, env={"NASTY": "a'b\"\n!c $(exit 1)"})
        with Bench(device) as bench, bench.lease("odd"):
            agents = [p for p in server.processes() if p.name() == "farm-agent"]
            assert agents[0].environ()["NASTY"] == device.env["NASTY"]


def test_thirty_devices_behind_one_jump_host_and_two_ports_of_one_address(sshd, tmp_path):
    with Sshd(tmp_path / "second") as second:
        devices = [
            Device(f"d{n}", replace(second.address, jump=(sshd.address,)), exclusive=False) for n in range(30)
        ]
        with Bench(*devices, Device("first", sshd.address)) as bench:
            assert all(bench.wait_for(name, "idle", 120).up for name in bench.group.monitors)
        assert (second.home / ".cache/tvm-farm/device/runtimes").is_dir()
        assert (sshd.home / ".cache/tvm-farm/device/runtimes").is_dir()
