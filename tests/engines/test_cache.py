import os
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from farm.core.errors import BuildFailed, InputError
from farm.core.lab.platform import Platform
from farm.core.runs.artifact import LIBRARY, Artifact, BuildRequest, Kernel, Reference
from farm.core.runs.bundle import Bundle
from farm.core.runs.variant import Variant
from farm.core.runs.workload import Matmul, Schedule, Tensor, Workload
from farm.engines import cache, versions

SIZE = 100_000


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    libraries = tmp_path / "tvm"
    libraries.mkdir()
    for name in ("libtvm_compiler.so", "libtvm_runtime.so"):
        (libraries / name).write_text(name)
    monkeypatch.setenv("TVM_LIBRARY_PATH", str(libraries))
    monkeypatch.setenv("FARM_CACHE", str(tmp_path / "cache"))
    versions.loaded.cache_clear()
    yield
    versions.loaded.cache_clear()


def request(m=1):
    return BuildRequest(Workload("a", Matmul(m=m)), Variant(), Platform({"kind": "llvm"}, "x86_64"))


def make(key, folder):
    (folder / LIBRARY).write_bytes(bytes(SIZE))
    kernels = (Kernel("k", "rule", "fallback", args=(Tensor((2, 3)),)),)
    bundle = Bundle.of([folder / LIBRARY])
    return Artifact(
        key, folder, bundle, "model", "main", (), reference=Reference("numpy", 1e-4), kernels=kernels
    )


def child(code):
    """Runs `code` in a fresh interpreter that has `cache`, `request` and `make`."""
    prelude = f"import runpy, sys, time; globals().update(runpy.run_path({__file__!r}))\n"
    return subprocess.Popen([sys.executable, "-c", prelude + code], stdout=subprocess.PIPE, text=True)


def age(artifact, hours):
    os.utime(artifact.folder, (time.time() - hours * 3600,) * 2)


def test_a_second_request_finds_the_first_whatever_its_name():
    assert cache.lookup(request()) is None
    built = cache.get_or_build(request(), make)
    assert not built.cached
    renamed = replace(request(), workload=Workload("b", Matmul(m=1)))
    assert cache.lookup(renamed) == cache.get_or_build(renamed, None) == replace(built, cached=True)


def test_all_that_changes_the_code_changes_the_key(tmp_path):
    keys = [
        cache.key(request()),
        cache.key(request(m=2)),
        cache.key(replace(request(), variant=Variant(Schedule.NAIVE))),
        cache.key(replace(request(), platform=Platform({"kind": "llvm", "mcpu": "haswell"}, "x86_64"))),
    ]
    (tmp_path / "tvm/libtvm_compiler.so").write_text("my own build")
    versions.loaded.cache_clear()  # As in a new process.
    assert len({*keys, cache.key(request())}) == 5


def test_an_nvcc_that_is_installed_or_upgraded_changes_a_cuda_builds_key(tmp_path, monkeypatch):
    cuda = replace(request(), platform=Platform({"kind": "cuda"}, "x86_64", "cuda"))
    monkeypatch.setenv("PATH", str(tmp_path))
    keys = {cache.key(cuda)}
    for installed_at in (1, 2):
        (tmp_path / "nvcc").touch(0o700)
        os.utime(tmp_path / "nvcc", (installed_at, installed_at))
        keys.add(cache.key(cuda))
    assert len(keys) == 3


@pytest.mark.parametrize("name", [LIBRARY, cache.MANIFEST])
@pytest.mark.parametrize("content", [None, b"", b"x" * SIZE], ids=["missing", "empty", "overwritten"])
def test_a_damaged_entry_is_built_again(name, content):
    file = cache.get_or_build(request(), make).folder / name
    file.unlink()
    if content is not None:
        file.write_bytes(content)
        os.utime(file, (1, 1))
    assert cache.lookup(request()) is None
    assert (cache.get_or_build(request(), make).folder / LIBRARY).read_bytes() == bytes(SIZE)


def test_a_failed_build_leaves_nothing(tmp_path):
    def fail(key, folder):
        make(key, folder)
        raise BuildFailed("no")

    with pytest.raises(BuildFailed):
        cache.get_or_build(request(), fail)
    assert list((tmp_path / "cache/artifacts").iterdir()) == []


def test_concurrent_processes_build_once():
    code = "print(cache.get_or_build(request(), lambda *a: (time.sleep(0.5), make(*a))[1]).cached)"
    children = [child(code) for _ in range(3)]
    assert sorted(process.communicate()[0].strip() for process in children) == ["False", "True", "True"]


def test_a_killed_build_neither_blocks_nor_stays(tmp_path):
    with child(
        "cache.get_or_build(request(), lambda *a: (make(*a), print(flush=True), time.sleep(600)))"
    ) as process:
        process.stdout.readline()
        process.kill()
    assert cache.lookup(request()) is None
    other = cache.get_or_build(request(m=2), make)
    assert list((tmp_path / "cache/artifacts").iterdir()) == [other.folder]
    assert not cache.get_or_build(request(), make).cached


def test_the_least_recently_used_goes_first(monkeypatch):
    monkeypatch.setenv("FARM_CACHE_LIMIT_GB", str(2.5 * SIZE / 1e9))
    age(cache.get_or_build(request(1), make), hours=5)
    age(cache.get_or_build(request(2), make), hours=4)
    cache.lookup(request(1))
    cache.get_or_build(request(3), make)
    assert [cache.lookup(request(m)) is not None for m in (1, 2, 3)] == [True, False, True]


def test_recent_entries_are_spared_up_to_twice_the_limit(monkeypatch):
    monkeypatch.setenv("FARM_CACHE_LIMIT_GB", str(1.7 * SIZE / 1e9))
    for m in range(1, 6):
        age(cache.get_or_build(request(m), make), hours=(6 - m) / 10)
    assert [cache.lookup(request(m)) is not None for m in range(1, 6)] == [False, False, True, True, True]


def test_an_entry_larger_than_the_limit_survives_its_own_build(monkeypatch):
    monkeypatch.setenv("FARM_CACHE_LIMIT_GB", "0")
    assert (cache.get_or_build(request(), make).folder / LIBRARY).exists()


def test_a_bad_limit_is_named(monkeypatch):
    monkeypatch.setenv("FARM_CACHE_LIMIT_GB", "lots")
    with pytest.raises(InputError, match='FARM_CACHE_LIMIT_GB is "lots"'):
        cache.get_or_build(request(), make)


def test_lookup_imports_no_heavy_library():
    code = "cache.lookup(request()); print([m for m in ('tvm', 'onnx', 'onnxruntime') if m in sys.modules])"
    assert child(code).communicate()[0] == "[]\n"
