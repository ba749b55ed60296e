"""The asking side of `--on`."""

from __future__ import annotations

import contextlib
import getpass
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from farm.remote.frames import GREETING, SESSION_ARGUMENT, Link

_CARRIED_VARIABLES = ("TERM", "NO_COLOR", "FORCE_COLOR", "COLUMNS", "FARM_DEBUG", "TZ")


class _Failed(Exception):
    pass


def hand_over() -> None:
    """Returns only if this process is to do its own command line."""
    if sys.argv[1:] == [SESSION_ARGUMENT]:
        from farm.remote import session

        sys.exit(session.serve())
    controller, arguments = _controller(sys.argv[1:])
    if controller:
        try:
            sys.exit(_on(controller, arguments))
        except (_Failed, OSError) as error:
            sys.exit(f"--on {controller}: {error}")
        except KeyboardInterrupt:
            sys.exit(130)


def _controller(arguments: list[str]) -> tuple[str | None, list[str]]:
    for place, argument in enumerate(arguments):
        if argument == "--":
            break
        if argument.startswith("--on="):
            return argument.removeprefix("--on="), arguments[:place] + arguments[place + 1 :]
        if argument == "--on" and arguments[place + 1 :]:
            return arguments[place + 1], arguments[:place] + arguments[place + 2 :]
    return os.environ.get("FARM_ON"), arguments


def _on(controller: str, arguments: Sequence[str]) -> int:
    destination = f"ssh://{controller}" if ":" in controller else controller
    program = f"{os.environ.get('FARM_ON_COMMAND', 'farm')} {SESSION_ARGUMENT}"
    options = ("-T", "-o", "ConnectTimeout=15", "-o", "ServerAliveInterval=5")
    command = [*shlex.split(os.environ.get("FARM_SSH", "ssh")), *options, "--", destination, program]
    # Ctrl-C is for the command. ssh must outlast it, to bring back what had finished.
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    ssh = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    signal.signal(signal.SIGINT, before)
    assert ssh.stdin and ssh.stdout
    try:
        if not any(line.endswith(GREETING) for line in ssh.stdout):
            raise _Failed(
                "ssh could not log in"
                if ssh.wait() == 255
                else "found no farm there that takes --on; set FARM_ON_COMMAND to its path there"
            )
        return _converse(Link(ssh.stdout, ssh.stdin), arguments)
    except (EOFError, BrokenPipeError):
        raise _Failed(
            "the connection was lost; a run that had begun keeps its results, and can be resumed"
        ) from None
    finally:
        ssh.terminate()


def _converse(link: Link, arguments: Sequence[str]) -> int:
    from farm.core.bundle import file_sha256
    from farm.remote.named_files import named_in
    from farm.workloads.surroundings import current_commit

    named = named_in(arguments)
    hashes = {file: file_sha256(file) for file in named.inputs}
    variables = {name: os.environ[name] for name in _CARRIED_VARIABLES if name in os.environ}
    variables |= {
        "FARM_COMMIT": current_commit() or "",
        "FARM_USER": os.environ.get("FARM_USER") or getpass.getuser(),
    }
    around_outputs = [each for path in named.outputs for each in (path.parent, path)]
    link.send(
        "command",
        arguments=named.arguments,
        folder=str(Path.cwd()),
        files=[[str(file), digest, file.stat().st_mode] for file, digest in hashes.items()],
        links=[[str(path), str(path.readlink())] for path in named.links],
        folders=[str(path) for path in (*named.folders, *around_outputs) if path.is_dir()],
        full=[str(path) for path in named.outputs if path.is_dir() and any(path.iterdir())],
        outputs=list(map(str, named.outputs)),
        variables=variables,
        terminals=[sys.stdout.isatty(), sys.stderr.isatty()],
        terminal_size=list(shutil.get_terminal_size()),
    )
    by_hash = {digest: file for file, digest in hashes.items()}
    for digest in link.receive()[0]["hashes"]:
        print(
            f"Sending {by_hash[digest].name} ({by_hash[digest].stat().st_size / 1e6:.1f} MB)", file=sys.stderr
        )
        link.send_file(by_hash[digest])
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: link.send("signal", number=number))
    while (received := link.receive())[0]["kind"] != "exit":
        frame, data = received
        if frame["kind"] in ("file", "folder"):
            _receive(link, frame, named.outputs)
        else:
            stream = (sys.stdout if frame["stream"] == 1 else sys.stderr).buffer
            with contextlib.suppress(BrokenPipeError):
                stream.write(data)
                stream.flush()
    return int(received[0]["status"])


def _receive(link: Link, frame: dict[str, Any], outputs: Sequence[Path]) -> None:
    file = Path(os.path.normpath(frame["path"]))
    if not any(map(file.is_relative_to, outputs)):
        raise _Failed(f"it sent {file}, which the command does not name as an output")
    if frame["kind"] == "folder":
        file.mkdir(parents=True, exist_ok=True)
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile() as arrived:  # A lost connection leaves the earlier file as it was.
        link.receive_file(arrived)
        arrived.seek(0)
        with file.open("wb") as target:
            shutil.copyfileobj(arrived, target)
    if frame["executable"]:
        file.chmod(file.stat().st_mode | 0o111)
