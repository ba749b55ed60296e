"""A real OpenSSH server on loopback, whose logins find no Python, compiler or TVM on their PATH."""

import contextlib
import getpass
import os
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import psutil

from farm.core.lab.device import Ssh
from tests.support.programs import need


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def make_key(path, passphrase=""):
    keygen = need("ssh-keygen", "openssh-client")
    subprocess.run([keygen, "-q", "-t", "ed25519", "-N", passphrase, "-f", path], check=True)
    return path


class Sshd:
    def __init__(self, folder, extra="", host="127.0.0.1", prefix=(), tools=("sh",)):
        """`prefix` is a command to run it under, such as one that enters a network namespace."""
        self.folder = Path(folder)
        self.host, self.port, self.prefix = host, free_port(), list(prefix)
        self.home = self.folder / "home"
        self.home.mkdir(parents=True)
        (self.folder / "bin").mkdir()
        for tool in tools:
            (self.folder / "bin" / tool).symlink_to(shutil.which(tool))
        self.key = make_key(self.folder / "client")
        self.host_key = make_key(self.folder / "host")
        self.known_hosts = self.folder / "known_hosts"
        self.known_hosts.write_text(f"[{host}]:{self.port} {self.host_key.with_suffix('.pub').read_text()}")
        (self.folder / "sshd_config").write_text(
            f"ListenAddress {host}:{self.port}\nHostKey {self.host_key}\nPidFile none\nUsePAM no\n"
            f"AuthorizedKeysFile {self.key}.pub\nStrictModes no\nPasswordAuthentication no\n"
            f"KbdInteractiveAuthentication no\nSetEnv PATH={self.folder / 'bin'} HOME={self.home}\n{extra}\n"
        )
        self.process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        program = need("sshd", "openssh-server")
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)
        log = self.folder / "sshd.log"
        log.write_text("")
        command = [*self.prefix, program, "-D", "-E", log, "-f", self.folder / "sshd_config"]
        self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        deadline = time.monotonic() + 30
        while "Server listening" not in log.read_text():
            assert self.process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.01)

    def stop(self):
        """As when a device loses power: the server and all that runs under it die at once."""
        if self.process:
            for process in [psutil.Process(self.process.pid), *self.processes()]:
                with contextlib.suppress(psutil.Error):
                    process.send_signal(signal.SIGKILL)
            self.process.wait()
            self.process = None

    def processes(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    @property
    def address(self):
        return Ssh(self.host, self.port, getpass.getuser(), self.key, self.known_hosts)

    def entry(self, **keys):
        """An inventory's entry for a device behind it."""
        login = {"host": self.host, "port": self.port, "user": getpass.getuser()}
        files = {"identity_file": str(self.key), "known_hosts": str(self.known_hosts)}
        return {"ssh": login | files, **keys}
