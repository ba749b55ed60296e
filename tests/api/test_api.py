"""The Python API takes what the command line does, and refuses the rest by name."""

import re
import subprocess
from pathlib import Path

import pytest

import farm
from farm.core.system.loop import Loop
from farm.workloads.surroundings import current_commit
from tests.support.lab import write


def test_one_name_is_not_taken_for_its_letters():
    farm.drain("pi")
    assert farm.drained() == {"pi"}
    farm.undrain("pi")
    assert not farm.drained()


def test_probe_takes_names(tmp_path, monkeypatch):
    devices = {name: {"local": True, "workdir": str(tmp_path)} for name in ("one", "two")}
    monkeypatch.setenv("FARM_INVENTORY", str(write(tmp_path / "lab.yaml", devices=devices)))
    assert [(found.name, found.error) for found in farm.probe("two")] == [("two", None)]


def test_explain_takes_names():
    assert [kernel.rule for kernel in farm.explain("matmul", "opencl", "naive").kernels] == ["naive"]
    with pytest.raises(farm.InputError, match="several workloads"):
        farm.explain("quick", "opencl")
    with pytest.raises(farm.InputError, match="default"):
        farm.explain("matmul", "opencl", "defualt")


@pytest.mark.parametrize("seconds", [0, -1, float("nan")])
def test_a_time_limit_must_be_positive(seconds):
    with pytest.raises(farm.InputError, match="timeout_seconds must be above 0"):
        farm.RunOptions(timeout_seconds=seconds)


def test_a_closed_fleet_says_so():
    async def nothing():
        pass

    (loop := Loop()).close()
    with pytest.raises(farm.FarmError, match="closed"):
        loop.wait(nothing())


def test_a_shape_given_twice_is_swept(tmp_path):
    (tmp_path / "m.onnx").touch()
    suite = farm.load_suite(tmp_path / "m.onnx", shapes=["n=16", "ids=1x8", "n=64", "n=16"])
    assert [(w.name, w.definition.shapes) for w in suite.workloads] == [
        ("m-n16", {"n": 16, "ids": (1, 8)}),
        ("m-n64", {"n": 64, "ids": (1, 8)}),
    ]
    assert farm.load_suite(tmp_path / "m.onnx", shapes="n=16").workloads[0].name == "m"


def test_the_commit_is_the_working_folders(tmp_path, monkeypatch):
    def git(*arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@localhost"]
        return subprocess.check_output(["git", *identity, *arguments], text=True).strip()

    monkeypatch.chdir(tmp_path)
    git("init", "-q")
    assert current_commit() is None
    (tmp_path / "tracked").write_text("1")
    git("add", "tracked")
    git("commit", "-qm", "First")
    (tmp_path / "report.md").touch()
    assert current_commit() == git("rev-parse", "HEAD")
    (tmp_path / "tracked").write_text("22")
    assert current_commit() == git("rev-parse", "HEAD") + "-dirty"


def test_the_manual_lists_every_public_name():
    words = set(re.findall(r"\w+", (Path(__file__).parents[2] / "docs/python.md").read_text()))
    assert {*farm.__all__, *farm.config.__all__, *farm.results.__all__} - words == set()
