import re

import numpy as np
import pytest
import tvm
from scipy import special
from tvm import te

from farm.compiler import codegen
from farm.compiler.cpu.schedule import schedule_kernel
from farm.compiler.targets import resolve

FUNCTIONS = {"exp": np.exp, "sigmoid": special.expit, "tanh": np.tanh, "erf": special.erf}


def compiled(name, values):
    x = te.placeholder(values.shape, "float32")
    func = te.create_prim_func([x, te.compute(values.shape, lambda i: getattr(te, name)(x[i]))])
    platform = resolve("llvm", None)
    module = codegen.generate(tvm.IRModule.from_expr(schedule_kernel(func, platform)[0]), platform)
    # A call for each vector, to the C library or for memory, costs many times the arithmetic.
    assert not re.search("expf|erff|AllocWorkspace", module.inspect_source("asm"))
    result = tvm.runtime.tensor(np.zeros_like(values))
    module(tvm.runtime.tensor(values), result)
    return result.numpy()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_polynomials_keep_their_relative_precision(name):
    sizes = np.geomspace(1e-20, 80, 4096, dtype="float32")
    values = np.concatenate([sizes, -sizes])
    np.testing.assert_allclose(compiled(name, values), FUNCTIONS[name](values.astype("float64")), rtol=5e-6)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_masked_scores_and_nan_behave(name):
    values = np.float32([-np.inf, -3.4e38, -1e4, np.nan] * 4)
    np.testing.assert_allclose(compiled(name, values), FUNCTIONS[name](values), rtol=0, atol=1e-37)
