"""A compiler engineer's own IR, from Python."""

import numpy as np
import pytest
import tvm
from tvm import te

import farm
from tests.support import lab


def doubling():
    a = te.placeholder((64,))
    return te.create_prim_func([a, te.compute((64,), lambda i: a[i] * 2)])


def test_a_function_is_run_and_is_compiled_for_a_lease(open_fleet, tmp_path):
    fleet = open_fleet(here={"local": True})
    results = fleet.run([doubling(), tvm.IRModule({"main": doubling()})], options=lab.QUICK).results
    assert [(result.workload, result.verified) for result in results] == [("main", True), ("module", True)]
    library = farm.build(doubling(), fleet.inventory.devices[0], tmp_path / "double.so")
    with fleet.lease("here") as remote:
        remote.upload(str(library))
        x, y = (tvm.runtime.tensor(np.ones(64, "float32"), remote.cpu()) for _ in range(2))
        remote.load_module(library.name)["main"](x, y)
        assert (y.numpy() == 2).all()


@pytest.mark.parametrize(("form", "text"), [("tir", "T.vectorized"), ("llvm", "fmul <"), ("asm", "addps")])
def test_explain_shows_one_kernel(form, text):
    assert (
        text in farm.explain(doubling(), {"kind": "llvm", "mcpu": "haswell"}, kernel="m*", form=form).source
    )


def test_an_unknown_kernel_is_named():
    with pytest.raises(farm.InputError, match='no kernel "mian"; did you mean "main"'):
        farm.explain(doubling(), "llvm", kernel="mian")
