"""Host keys are always checked, whatever ~/.ssh/config says."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from farm.core.errors import Unreachable


@dataclass(frozen=True)
class HostKey:
    pattern: str
    """The host as a known_hosts file names it."""
    key: str
    fingerprint: str
    file: Path
    """The known_hosts file that it belongs in."""
    changed: bool
    """Whether another key is on record for this host."""

    def trust(self) -> None:
        self.file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        unfinished = self.file.exists() and self.file.read_bytes()[-1:] not in (b"", b"\n")
        with self.file.open("a") as file:
            file.write("\n" * unfinished + f"{self.pattern} {self.key}\n")


class UntrustedHost(Unreachable):
    def __init__(self, key: HostKey) -> None:
        super().__init__("host key", _advice(key))
        self.key = key

    def __reduce__(self) -> tuple[type[UntrustedHost], tuple[HostKey]]:
        return UntrustedHost, (self.key,)


def _advice(key: HostKey) -> str:
    if key.changed:
        forget = shlex.join(["ssh-keygen", "-R", key.pattern, "-f", str(key.file)])
        return (
            f"the key of {key.pattern} has changed, to {key.fingerprint}. If the device "
            f"was reinstalled, run `{forget}` and then `farm check` to approve the new key"
        )
    return (
        f"{key.pattern} is not in {key.file}. Its fingerprint is {key.fingerprint}; "
        "run `farm check` in a terminal to approve it"
    )


def read_known_hosts(files: Sequence[Path]) -> bytes:
    return b"\n".join(file.read_bytes() for file in files if file.is_file()) + b"\n"
