"""The asking side of `--on`."""

from __future__ import annotations

import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Sequence

from farm.core.errors import FarmError, InputError
from farm.remote.frames import ANNOUNCEMENT, GREETING, OTHER_VERSION, SESSION_ARGUMENT, Link


def hand_over() -> None:
    """Returns only if this process is to do its own command line."""
    if sys.argv[1:] == [SESSION_ARGUMENT]:
        from farm.remote import session

        sys.exit(session.serve())
    controller, arguments = _controller(sys.argv[1:])
    if controller:
        try:
            sys.exit(_on(controller, arguments))
        except InputError as error:
            print(error, file=sys.stderr)
            sys.exit(2)
        except (FarmError, OSError) as error:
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
        is_announced = False
        for line in ssh.stdout:
            if line.endswith(GREETING):
                break
            is_announced = line.endswith(ANNOUNCEMENT)
        else:
            raise FarmError(
                "ssh could not log in"
                if ssh.wait() == 255
                else "found no farm there that takes --on; set FARM_ON_COMMAND to its path there"
            )
        if not is_announced:
            raise FarmError(OTHER_VERSION)
        from farm.remote.asking import converse  # A command without --on should not pay for this import.

        return converse(Link(ssh.stdout, ssh.stdin), arguments)
    except (EOFError, BrokenPipeError):
        raise FarmError(
            "the connection was lost; a run that had begun keeps its results, and can be resumed"
        ) from None
    finally:
        ssh.terminate()
