"""A real dropbear on loopback, the SSH server of many small boards."""

import getpass
import os
import pwd
import re
import shlex
import subprocess

from tests.support.lab import until
from tests.support.programs import lacking, need
from tests.support.sshd import Sshd


class Dropbear(Sshd):
    """It takes keys from the login's home alone, so it runs where /etc/passwd names another home."""

    def start(self):
        program, keygen = need("dropbear", "dropbear-bin"), need("dropbearkey", "dropbear-bin")
        if os.geteuid() != 0 or subprocess.run(["unshare", "--mount", "true"]).returncode:
            lacking("dropbear's tests need root, for a mount namespace")
        key = self.folder / "dropbear_key"
        made = subprocess.run(
            [keygen, "-t", "ed25519", "-f", key], check=True, capture_output=True, text=True
        )
        self.known_hosts.write_text(
            f"[{self.host}]:{self.port} {re.search('ssh-ed25519 .*', made.stdout)[0]}\n"
        )
        (self.home / ".ssh").mkdir(mode=0o700)
        (self.home / ".ssh/authorized_keys").write_text(self.key.with_suffix(".pub").read_text())
        user = pwd.getpwnam(getpass.getuser())
        (self.folder / "passwd").write_text(
            f"{user.pw_name}:x:{user.pw_uid}:{user.pw_gid}::{self.home}:/bin/sh\n"
        )
        # It unlinks its pid file when it ends, whoever that belongs to.
        options = ["-F", "-E", "-s", "-r", key, "-p", f"{self.host}:{self.port}", "-P", self.folder / "pid"]
        bind = shlex.join(["mount", "--bind", str(self.folder / "passwd"), "/etc/passwd"])
        command = ["unshare", "--mount", "sh", "-c", f'{bind} && exec "$@"', "-", program, *options]
        self.log = self.folder / "dropbear.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=log)
        until(lambda: "Not backgrounding" in self.log.read_text())

    def logins(self):
        return self.log.read_text().count("auth succeeded")
