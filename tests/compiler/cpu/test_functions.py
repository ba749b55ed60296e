import re

import numpy as np
import pytest
import tvm
from scipy import special
from tvm import te, tirx, topi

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


def test_exp_is_right_through_overflow_and_the_subnormal_numbers():
    values = np.linspace(-200, 100, 1 << 16, dtype="float32")
    with np.errstate(over="ignore"):
        wanted = np.exp(values.astype("float64")).astype("float32")
    smallest = np.finfo("float32").smallest_subnormal
    np.testing.assert_allclose(compiled("exp", values), wanted, rtol=5e-6, atol=smallest)


def test_argmax_of_a_function_without_vectors_is_right():
    x = te.placeholder((3, 64), "float32")
    flags = te.compute(x.shape, lambda i, j: tirx.Select(tirx.isnan(x[i, j]), 1.0, 0.0))
    func = te.create_prim_func([x, topi.argmax(flags, 1)])
    platform = resolve("llvm", None)
    module = codegen.generate(tvm.IRModule.from_expr(schedule_kernel(func, platform)[0]), platform)
    values = np.zeros((3, 64), "float32")
    values[range(3), [0, 21, 62]] = np.nan
    result = tvm.runtime.tensor(np.zeros(3, str(func.params[1].dtype)))
    module(tvm.runtime.tensor(values), result)
    assert result.numpy().tolist() == [0, 21, 62]
