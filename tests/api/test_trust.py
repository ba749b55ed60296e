"""A result that says "verified" is right, and one that says "cached" is of today's code."""

import os
import py_compile
import secrets
from dataclasses import replace

import numpy as np
import onnx.parser
import pytest

import farm
from farm.core.runs.artifact import EXPECTED, LIBRARY
from farm.core.runs.bundle import file_sha256
from farm.core.system import folders
from farm.engines import cache
from tests.support.lab import QUICK, kernel, write

KERNELS = """
import numpy as np
from tvm import te
from tvm.script import ir as I, relax as R, tirx as T

def scaled(factor, size=64):
    a = te.placeholder((size,), "float32", name="a")
    return te.create_prim_func([a, te.compute((size,), lambda i: a[i] * factor, name="b")])

def double(): return scaled(2.0)
def nearly_twice(a): return a * 2.02
def add(a, b): return a + b
def first(a, b): return a
def rectified(a): return np.maximum(a, 0)
def both(a, b): return np.zeros_like(a), a + b

@T.prim_func(s_tir=True)
def clears(a: T.Buffer((64,), "float32"), b: T.Buffer((64,), "float32"), c: T.Buffer((64,), "float32")):
    for i in range(64):
        c[i] = a[i] + b[i]
        a[i] = T.float32(0)

@I.ir_module
class Rectifies:
    @T.prim_func(s_tir=True)
    def relu(a: T.Buffer((64,), "float32"), b: T.Buffer((64,), "float32")):
        for i in range(64):
            a[i] = T.max(a[i], T.float32(0))
            b[i] = a[i]

    @R.function
    def main(x: R.Tensor((64,), "float32")):
        return R.call_tir(Rectifies.relu, (x,), R.Tensor((64,), "float32"))

@I.ir_module
class Remembers:
    @T.prim_func(s_tir=True)
    def copy(a: T.Buffer((64,), "float32"), b: T.Buffer((64,), "float32")):
        if b[0] != a[0]:
            T.call_extern("int32", "usleep", 10000)
            for i in range(64):
                b[i] = a[i]

    @R.function
    def main(x: R.Tensor((64,), "float32")):
        return R.call_tir(Remembers.copy, (x,), R.Tensor((64,), "float32"))

def scaled_by_surroundings():
    import os, pathlib, elsewhere, nested.size
    read = int(os.environ["SIZE"]) + int(pathlib.Path("size.txt").read_text())
    return scaled(2.0, read + elsewhere.N + nested.size.N)
"""


@pytest.fixture(scope="module")
def fleet(open_fleet, tmp_path_factory):
    return open_fleet(here={"local": True, "workdir": str(tmp_path_factory.mktemp("device"))})


@pytest.fixture
def run(fleet, tmp_path):
    (tmp_path / "kernels.py").write_text(KERNELS)

    def run_(options=QUICK, schedules=(), on_progress=None, usage=None, **workloads):
        suite = write(tmp_path / "suite.yaml", workloads=workloads, **usage or {})
        return fleet.run(suite, options=options, schedules=schedules, on_progress=on_progress).results

    return run_


def prebuilt(function, **keys):
    return kernel(function) | {"args": [{"shape": [64]}] * 3, "reference": "kernels.py:add"} | keys


def python(function, reference=None, **keys):
    return {"python": f"kernels.py:{function}", "reference": reference and f"kernels.py:{reference}"} | keys


def outcomes(results):
    return {result.workload: result.error or result.verified for result in results}


def scaling_model(path, factor):
    header = '<ir_version: 8, opset_import: ["": 17]> m (float[n, 4] x) => (float[n, 4] y)'
    onnx.save(onnx.parser.parse_model(f"{header} <float f = {{{factor}}}> {{ y = Mul(x, f) }}"), path)


def test_a_kernel_that_stops_computing_or_writes_where_it_may_not_fails_and_says_so(run):
    said = {
        "add_once": "after the timed calls, output 0 differs",
        "add_for_a_while": "after the timed calls, output 0 differs",
        "add_and_negate_an_input": "it overwrote its input, argument 1",
        "add_and_overrun": "it wrote out of bounds, past the end of argument 2: 8 bytes",
        "add_and_overrun_later": "after the timed calls, it wrote out of bounds",
        "add_and_underrun": "it wrote out of bounds, before the start of argument 2: 4 bytes",
    }
    right, unverified, *wrong = run(
        add=prebuilt("add"),
        unverified=prebuilt("add_and_overrun", reference=None),
        **{name: prebuilt(name) for name in said},
    )
    assert right.verified and "out of bounds" in unverified.error
    for result in wrong:
        assert (result.status, result.processes) == ("wrong_result", ())
        assert result.error.startswith(said[result.workload])


COLD = replace(QUICK, sampling=replace(QUICK.sampling, cold_cache=True))


@pytest.mark.parametrize(
    "mode",
    [{}, {"options": COLD}, {"usage": {"rate": 200}}, {"usage": {"duration": "1s"}}],
    ids=["plain", "cold", "paced", "duration"],
)
def test_a_repeated_call_that_saves_work_is_refused_or_timed_in_full(run, mode):
    skips, honest, in_place = run(
        skips=prebuilt("add_unless_right"),
        honest=prebuilt("add_after_a_slow_start"),
        in_place=prebuilt(
            "rectify_in_place", args=[{"shape": [64]}], in_place=0, reference="kernels.py:rectified"
        ),
        **mode,
    )
    assert (skips.status, skips.processes) == ("wrong_result", ())
    assert skips.error.startswith("it does less work when it is called again")
    assert honest.verified and in_place.verified
    assert min(in_place.samples_seconds) >= 0.01  # It sleeps that long on its inputs, and not on its results.


def test_every_way_to_keep_work_for_the_next_call_is_refused(run):
    less, stale = (
        "it does less work when it is called again",
        "it reuses an earlier call's work: when argument",
    )
    cases = {
        "partly": (prebuilt("add_sooner_if_right"), less),
        "by_inputs": (prebuilt("add_unless_seen"), less),
        "model": (python("Remembers"), less),
        "unverified": (prebuilt("add_unless_right", reference=None), less),
        "undeclared": (kernel("rectify_in_place") | {"args": [{"shape": [64]}]}, less),
        "result": (prebuilt("add_and_keep"), f"{stale} 0"),
        "one_input": (prebuilt("add_and_keep_an_input"), f"{stale} 1"),
        "unverified_result": (prebuilt("add_and_keep", reference=None), f"{stale} 0"),
    }
    *refused, unused_input = run(
        **{name: workload for name, (workload, _) in cases.items()},
        unused_input=prebuilt("copy_after_a_slow_start", reference="kernels.py:first"),
    )
    said = {each.workload: (each.error or "")[: len(cases[each.workload][1])] for each in refused}
    assert said == {name: words for name, (_, words) in cases.items()}
    assert unused_input.verified


def test_a_kernel_may_write_to_an_input_that_it_declares(run):
    found = outcomes(
        run(
            library=prebuilt("add_in_place", args=[{"shape": [64]}] * 2, in_place=[0]),
            declared=python("clears", in_place=0),
            returned=python("clears", "both"),
            model=python("Rectifies", in_place=0),
            undeclared=python("clears", "add"),
            unreferenced=python("clears"),
            undeclared_model=python("Rectifies"),
        )
    )
    assert [found.pop(name) for name in ("library", "declared", "returned", "model")] == [True] * 4
    assert set(found.values()) == {
        "it overwrote its input, argument 0; if it should, declare `in_place: [0]`"
    }


def test_a_tolerance_decides_without_a_new_build_and_accuracy_is_recorded(run):
    tolerances = {"usual": None, "wide": 0.02, "narrow": 0.001, "cosine": {"cosine": 0.999}}
    usual, wide, narrow, cosine = run(
        **{n: python("double", "nearly_twice", tolerance=t) for n, t in tolerances.items()}
    )
    assert [r.status for r in (usual, wide, narrow, cosine)] == ["wrong_result", "ok", "wrong_result", "ok"]
    assert wide.build_cached and cosine.build_cached
    assert (wide.accuracy.cosine, wide.accuracy.top1_agreement) == (pytest.approx(1), None)
    assert wide.accuracy.sqnr_db == pytest.approx(20 * np.log10(2.02 / 0.02), abs=0.01)


def test_whatever_a_function_reads_is_read_on_every_run_in_the_callers_surroundings(
    run, tmp_path, monkeypatch
):
    (tmp_path / "nested").mkdir()
    (tmp_path / "library").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "library")
    monkeypatch.chdir(tmp_path)

    def module(path, size):
        """With bytecode that Python takes for current."""
        path.write_text(f"N = {size}")
        os.utime(path, (1e9, 1e9))
        if size == 1:
            py_compile.compile(path)

    edits = [
        lambda size: monkeypatch.setenv("SIZE", str(size)),
        lambda size: (tmp_path / "size.txt").write_text(str(size)),
        lambda size: module(tmp_path / "library/elsewhere.py", size),
        lambda size: module(tmp_path / "nested/size.py", size),
    ]
    for edit in edits:
        edit(1)
    operations = [run(w=python("scaled_by_surroundings"))[0].flops]
    for edit in edits:
        edit(2)
        operations.append(run(w=python("scaled_by_surroundings"))[0].flops)
    assert operations == [4, 5, 6, 7, 8]


def test_an_edit_rebuilds_only_the_function_that_returns_something_else(run, tmp_path):
    def with_neighbour():
        (tmp_path / "kernels.py").write_text(
            f"{KERNELS}\ndef new(): return scaled({secrets.randbelow(2**22)}.0)"
        )
        return run(same=python("double"), new=python("new"))

    with_neighbour()
    assert [result.build_cached for result in with_neighbour()] == [True, False]
    assert not run(replace(QUICK, rebuild=True), same=python("double"))[0].build_cached


def test_files_that_are_saved_in_mid_run_change_nothing_of_it(run, fleet, tmp_path):
    def save(factor):
        scaling_model(tmp_path / "m.onnx", factor)
        (tmp_path / "kernels.py").write_text(f"{KERNELS}\ndef edited(): return scaled({factor})")

    def artifacts(**arguments):
        results = run(schedules="naive,default", m={"onnx": "m.onnx"}, f=python("edited"), **arguments)
        assert all(result.verified for result in results)
        return [(result.artifact, result.build_cached) for result in results]

    def interrupt(_):
        save(factor + 1)
        raise KeyboardInterrupt

    factor = float(secrets.randbelow(2**22))
    save(factor)
    with pytest.raises(farm.Interrupted):
        artifacts(on_progress=interrupt)
    resumed = [(result.artifact, True) for result in fleet.resume().results]
    assert not set(artifacts()) & set(resumed)
    save(factor)
    assert artifacts() == resumed


@pytest.mark.parametrize("name", [EXPECTED, LIBRARY, cache.MANIFEST])
def test_a_damaged_cache_file_of_the_same_size_and_time_is_not_blamed_on_the_kernel(run, tmp_path, name):
    scaling_model(tmp_path / "m.onnx", secrets.randbelow(2**22) + 0.5)
    (first,) = run(m={"onnx": "m.onnx"})
    built, copy = (
        cache.find(first.artifact).folder / name,
        folders.sources() / file_sha256(tmp_path / "m.onnx"),
    )
    on_device = max(tmp_path.parent.glob(f"device*/artifacts/*/{LIBRARY}"), key=lambda f: f.stat().st_mtime)
    for file in (built, copy, on_device):
        status, content = file.stat(), file.read_bytes()
        file.write_bytes(content.replace(b"4", b"5") if name == cache.MANIFEST else content[::-1])
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    (again,) = run(m={"onnx": "m.onnx"})
    assert (again.verified, again.build_cached, again.artifact) == (True, False, first.artifact)
