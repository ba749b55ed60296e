"""Wherever an export is killed, the next one can use its folder."""

import itertools
import os
import signal
import sys

import pytest

from farm.core.errors import InputError
from farm.exporting import destination


def write(folder, text):
    with destination.replacing(folder) as draft:
        for name in ("model/model.txt", "lib/library.so", "run"):
            (draft / name).parent.mkdir(exist_ok=True)
            (draft / name).write_text(text)


def was_killed(folder, at_change):
    if (pid := os.fork()) == 0:
        changes = itertools.count()

        def hook(event, _):
            if event in ("os.mkdir", "os.remove", "os.rmdir", "os.rename") and next(changes) == at_change:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.addaudithook(hook)
            write(folder, "killed")
        finally:
            os._exit(0)
    return os.WIFSIGNALED(os.waitpid(pid, 0)[1])


def test_a_kill_at_any_step_blocks_nothing_and_leaves_nothing(tmp_path):
    write(tmp_path, "whole")
    step = 0
    while was_killed(tmp_path, step):
        write(tmp_path, "whole")
        assert {path.name for path in tmp_path.iterdir()} == {"SHA256SUMS", "lib", "model", "run"}
        step += 1
    assert step > 10


@pytest.mark.parametrize("name", [".draft-mine/run", ".draft-chapter1/notes.txt"])
def test_a_folder_that_only_looks_like_a_draft_is_kept(tmp_path, name):
    (tmp_path / name).parent.mkdir()
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="not as an export wrote it"):
        write(tmp_path, "new")
    assert (tmp_path / name).read_text() == "mine"
