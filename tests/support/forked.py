"""The `farm` command in a fork of a process that has imported it, which saves a second each time."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload([__name__, "farm.__main__", "farm.cli.main", "farm.api.fleet"])


def run(arguments, timeout, env=None, cwd=None):
    """As `subprocess.run` with captured text, but variables that Python reads at its start have no effect."""
    with tempfile.TemporaryDirectory() as scratch:
        out, err = Path(scratch, "out"), Path(scratch, "err")
        where = Path(cwd or ".").absolute()
        process = _FORKS.Process(target=_command, args=(arguments, dict(env or os.environ), where, out, err))
        process.start()
        try:
            process.join(timeout)
            if process.exitcode is None:
                raise subprocess.TimeoutExpired(arguments, timeout)
        finally:
            process.kill()
        return subprocess.CompletedProcess(arguments, process.exitcode, out.read_text(), err.read_text())


def _command(arguments, variables, cwd, out, err):
    from farm.__main__ import main

    os.environ.clear()
    os.environ.update(variables)
    os.chdir(cwd)
    for stream, path in enumerate((os.devnull, out, err)):
        os.dup2(os.open(path, os.O_RDWR | os.O_CREAT), stream)
    sys.argv = ["farm", *arguments]
    main()
