"""Exported folders, moved and started with an empty environment, as on a device."""

import shlex
import shutil
import subprocess

import numpy as np
import pytest

import farm
from benchmarks.hardware_check import pack
from farm.core.runs.workload import Matmul, Workload
from tests.gpu import drivers, kernels
from tests.gpu.sessions import ARCH, from_python, need_pocl
from tests.support import lab
from tests.support.programs import need

PRODUCT = Workload("product", Matmul(m=32, n=48, k=16))
NETWORK = Workload("network", from_python("small_network"))
REFERENCES = "def add(a, b): return a + b\n"


def started(folder, *prefix, env=None, status=0):
    done = subprocess.run(
        [*prefix, folder / "run", "--seconds", "0.01"], env=env or {}, cwd="/", capture_output=True, text=True
    )
    assert done.returncode == status, done.stdout + done.stderr
    return dict(line.split(": ", 1) for line in (done.stdout + done.stderr).splitlines())


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return farm.export(NETWORK, "llvm", tmp_path_factory.mktemp("export")).folder


@pytest.fixture
def folder(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "moved to a 'new' place")


def test_a_moved_folder_verifies_and_times_its_network(folder):
    said = started(folder)
    assert said["verified"] == "yes" and float(said["median"].split()[0]) > 0
    assert subprocess.run(["sha256sum", "--quiet", "-c", "SHA256SUMS"], cwd=folder).returncode == 0
    assert {path.parent.name for path in folder.glob("licenses/*/LICENSE")} == {
        "apache-tvm",
        "apache-tvm-ffi",
        "tvm-farm",
    }


def test_the_example_builds_by_the_readmes_command(folder):
    need("cc", "gcc")
    (command,) = (line for line in (folder / "README.md").read_text().splitlines() if "src/example.c" in line)
    assert subprocess.check_output(command, shell=True, cwd=folder, text=True).startswith("output 0 has ")


def test_other_weights_are_not_verified(folder):
    shard = folder / "model/tensors-0.bin"
    (np.fromfile(shard, "float32") * 1.01).astype("float32").tofile(shard)
    said = started(folder, status=1)
    assert said["verified"] == "no" and "output 0 differs" in said["error"] and "median" not in said


@pytest.mark.parametrize(
    "name", ["model/model.txt", "model/library.so", "lib/libtvm_ffi.so", "expected/0.bin"]
)
def test_a_missing_file_is_named(folder, name):
    (folder / name).unlink()
    assert name in started(folder, status=1)["error"]


def test_only_an_untouched_export_is_replaced(folder):
    farm.export(PRODUCT, "llvm", folder)
    assert started(folder)["model"].startswith("product")
    for name in ("src/example.c", "notes.txt"):
        before = (folder / name).read_bytes() if (folder / name).exists() else None
        (folder / name).write_text("mine")
        with pytest.raises(farm.InputError, match=f"holds {name}"):
            farm.export(PRODUCT, "llvm", folder)
        assert (folder / name).read_text() == "mine"
        if before:
            (folder / name).write_bytes(before)


@pytest.mark.parametrize(
    ("function", "keys", "status", "verified"),
    [
        ("add_once", {"reference": "references.py:add"}, 1, "no"),
        pytest.param("add", {}, 0, "no", marks=pytest.mark.slow),
    ],
)
def test_a_kernel_that_stops_working_fails_and_one_without_a_reference_says_so(
    tmp_path, function, keys, status, verified
):
    (tmp_path / "references.py").write_text(REFERENCES)
    entry = lab.kernel(function) | {"args": [{"shape": [64]}] * 3} | keys
    farm.export(lab.write(tmp_path / "suite.yaml", workloads={"add": entry}), "llvm", tmp_path / "out")
    said = started(tmp_path / "out", status=status)
    assert "median" in said and said["verified"] == verified


def test_a_kernel_that_skips_a_right_output_is_timed_on_fresh_ones(tmp_path):
    (tmp_path / "references.py").write_text(REFERENCES)
    entry = lab.kernel("add_unless_right") | {"args": [{"shape": [64]}] * 3, "reference": "references.py:add"}
    farm.export(lab.write(tmp_path / "suite.yaml", workloads={"add": entry}), "llvm", tmp_path / "out")
    said = started(tmp_path / "out")
    assert said["verified"] == "yes" and float(said["fastest"].split()[0]) >= 10  # It sleeps for that long.


def test_a_devices_export_keeps_its_cores_and_no_secret(sshd, tmp_path):
    env = dict.fromkeys(("TOKEN", "TVM_TOKEN", "CUDA_KEY"), "hunter2") | {"CUDA_MODULE_LOADING": "LAZY"}
    devices = {
        "arm": sshd.entry(cores=[1], env=env, **lab.emulated_arm()),
        "x86": sshd.entry(),
    }
    inventory = lab.write(tmp_path / "lab.yaml", devices=devices)
    suite = lab.write(tmp_path / "suite.yaml", workloads={"mm": lab.SMALL_MATMUL})
    arguments = ("export", suite, "-i", inventory, "-o", tmp_path / "out")
    assert "choose one with --device" in lab.cli(*arguments, status=2).stderr
    lab.cli(*arguments, "-d", "arm")
    said = started(tmp_path / "out", *shlex.split(devices["arm"]["emulator"]))
    assert (said["verified"], said["cores"], said["threads"]) == ("yes", "1", "1")
    settings = (tmp_path / "out/model/model.txt").read_text()
    assert "hunter2" not in settings and "CUDA_MODULE_LOADING=LAZY" in settings


def test_a_cuda_network_is_launched_as_one_graph(tmp_path, monkeypatch):
    emulator = drivers.Emulator(tmp_path / "emulator")
    monkeypatch.setenv("FARM_NVCC", str(emulator.nvcc))
    suite = lab.write(
        tmp_path / "suite.yaml", workloads={"net": {"python": f"{kernels.__file__}:small_network"}}
    )
    lab.cli("export", suite, "--target", "cuda -arch=sm_87", "-o", tmp_path / "out")
    said = started(tmp_path / "out", env=emulator.variables)
    assert (said["verified"], said["gpu"], said["launched as"]) == ("yes", "Stand-in 0", "one CUDA graph")
    assert (
        "no NVIDIA driver" in started(tmp_path / "out", env={"FARM_GPU_LIBRARY": "absent"}, status=1)["error"]
    )


def test_the_hardware_check_prints_a_table_and_fails_on_a_wrong_result(tmp_path):
    pack.pack(tmp_path / "check.tar.gz", [f"opencl:{ARCH}", f"sm_90:{ARCH}"], {"mm": PRODUCT.definition})
    shutil.unpack_archive(tmp_path / "check.tar.gz", tmp_path, filter="tar")
    command = ["env", "-i", "PATH=/usr/bin:/bin", f"OCL_ICD_VENDORS={need_pocl()['OCL_ICD_VENDORS']}"]
    command.append(tmp_path / "hardware-check/check")
    row = subprocess.check_output(command, text=True).splitlines()[2].split(" | ")
    assert (row[1], row[3]) == ("opencl", "yes")
    np.ones(32 * 48, "float32").tofile(tmp_path / f"hardware-check/{ARCH}/opencl/mm/expected/0.bin")
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "| no |" in done.stdout and "differs from numpy" in done.stdout


def test_a_stored_runs_artifact_is_exported_from_the_cache_or_as_it_was_kept(
    open_fleet, tmp_path, monkeypatch
):
    fleet = open_fleet(here={"local": True, "workdir": str(tmp_path / "device")})
    suite = lab.write(tmp_path / "suite.yaml", workloads={"mm": lab.SMALL_MATMUL})
    plain, labelled = (fleet.run(suite, options=lab.QUICK, label=label) for label in (None, "main"))
    assert farm.export_stored(plain.id, "mm", tmp_path / "a").artifact == plain.results[0].artifact
    assert started(tmp_path / "a")["verified"] == "yes"
    with pytest.raises(farm.InputError, match=r'no result for the device "hare".*here'):
        farm.export_stored("main", "mm", tmp_path / "b", "hare")

    monkeypatch.setattr("farm.engines.cache._root", lambda: tmp_path / "wiped")
    assert farm.export_stored("main", "mm", tmp_path / "b").artifact == labelled.results[0].artifact
    assert started(tmp_path / "b")["verified"] == "yes"
    with pytest.raises(farm.InputError, match="the cache no longer has"):
        farm.export_stored(plain.id, "mm", tmp_path / "c")
