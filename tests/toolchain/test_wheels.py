import platform
import tomllib
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

from farm.core.errors import FarmError, Unsupported
from farm.core.runs.bundle import file_sha256
from farm.toolchain import wheels

FOREIGN = "aarch64" if platform.machine() == "x86_64" else "x86_64"


@pytest.fixture
def supplied(tmp_path, monkeypatch):
    monkeypatch.setenv("FARM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("FARM_WHEELS", str(tmp_path))
    path = tmp_path / f"apache_tvm_ffi-0.1.14.post1-cp312-cp312-manylinux_2_28_{FOREIGN}.whl"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("tvm_ffi/lib/libtvm_ffi.so", "code")
    return path


def test_the_runtimes_are_those_of_the_pinned_compiler():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert {wheel.requirement for wheel in wheels.WHEELS} <= set(project["dependencies"])


def test_a_folder_supplies_wheels(supplied, monkeypatch):
    monkeypatch.setattr(
        wheels, "WHEELS", (replace(wheels.WHEELS[0], sha256={FOREIGN: file_sha256(supplied)}),)
    )
    assert [path.read_text() for path in wheels.runtime_libraries(FOREIGN)] == ["code"]


def test_a_wheel_with_another_hash_is_refused(supplied):
    with pytest.raises(FarmError, match="does not have the pinned SHA-256"):
        wheels.runtime_libraries(FOREIGN)


def test_a_missing_wheel_gives_the_command_that_fetches_it(supplied):
    supplied.unlink()
    with pytest.raises(FarmError, match=f"pip download .*{FOREIGN} apache-tvm-ffi=="):
        wheels.runtime_libraries(FOREIGN)


def test_an_architecture_without_wheels_points_to_the_ways_round():
    with pytest.raises(Unsupported, match=r"runtime_dir.*rpc"):
        wheels.runtime_libraries("armv7l")
