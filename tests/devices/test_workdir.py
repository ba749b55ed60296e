"""A device's workdir is closed to other accounts, and refused if one of them controls it."""

import os
import subprocess

import pytest

from farm.devices.workdir import guard, preparing_script
from tests.support.programs import lacking, need


@pytest.fixture(params=["sh", "busybox"])
def prepare(request, tmp_path):
    (tmp_path / "home").mkdir()
    shell = ["sh"] if request.param == "sh" else [need("busybox", "busybox"), "sh"]

    def run(setup, workdir):
        if "chown" in setup and os.geteuid():
            lacking("files of another account need root")
        subprocess.run(["sh", "-ec", f"umask 022; {setup}"], cwd=tmp_path, check=True)
        variables = {"PATH": os.environ["PATH"], "HOME": str(tmp_path / "home")}
        command = [*shell, "-c", preparing_script(workdir)]
        return subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(
    "setup", [":", "mkdir -p w/artifacts; chmod 777 w; touch w/mine", "mkdir real; ln -s real/ w"]
)
def test_it_is_closed(prepare, tmp_path, setup):
    assert prepare(setup, "w/").stdout == f"{(tmp_path / 'w').resolve()}\n"
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("w", "w/artifacts")] == [0o700] * 2


@pytest.mark.parametrize(
    ("setup", "workdir", "mode"), [("chmod 755 home", "~", 0o755), ("chmod 1777 home", "home", 0o1777)]
)
def test_in_a_shared_folder_only_the_farms_own_are_closed(prepare, tmp_path, setup, workdir, mode):
    assert prepare(setup, workdir).returncode == 0
    assert [(tmp_path / name).stat().st_mode & 0o7777 for name in ("home", "home/leases")] == [mode, 0o700]


@pytest.mark.parametrize(
    ("setup", "workdir"),
    [
        ("mkdir -m 777 w; chown 65534 w", "w"),
        ("mkdir -m 777 w; chown 65534 w", "w/inner"),
        ("ln -s home w; chown -h 65534 w", "w/"),
        ("ln -s home l; chown -h 65534 l; ln -s l/ w", "w"),
        ("mkdir -m 1777 w; ln -s ../home w/runtimes; chown -h 65534 w/runtimes", "w"),
        ("mkdir -p w/runtimes/a; chown 65534 w/runtimes/a", "w"),
    ],
)
def test_what_another_account_made_is_refused(prepare, tmp_path, setup, workdir):
    done = prepare(setup, workdir)
    assert done.returncode and "another account owns" in done.stderr
    assert not list((tmp_path / "home").iterdir())


def test_no_program_starts_from_a_workdir_that_was_replaced(prepare, tmp_path):
    command = ["sh", "-c", guard(prepare(":", "w").stdout.strip())]
    assert subprocess.run(command).returncode == 0
    prepare("mv w other; ln -s other w", "w")
    assert subprocess.run(command).returncode == 1
