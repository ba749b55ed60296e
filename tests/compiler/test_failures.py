"""A rule that raises is reported with the result, and in tests it ends the build."""

import numpy as np
import pytest
from tvm import te, tirx, topi

from farm import OnnxModel
from farm.compiler import failures
from farm.compiler.cpu import schedule as cpu
from farm.compiler.explain import explain
from farm.compiler.gpu import product
from farm.compiler.gpu import schedule as gpu
from farm.compiler.targets import resolve
from farm.core.errors import BuildFailed
from farm.core.runs.workload import Schedule
from farm.engines.build import build
from tests.compiler import onnx_models
from tests.compiler.running import request, verified
from tests.gpu.sessions import MALI, built, pocl_session


def broken(*arguments):
    raise ZeroDivisionError("a slip")


@pytest.fixture
def doomed(monkeypatch, tmp_path):
    """A model whose rules raise. Its weights are new each time, so that the cache does not know it."""
    monkeypatch.setattr(cpu, "RULES", (broken,))
    monkeypatch.setattr(product, "schedule", broken)
    weights = np.random.default_rng().random((8, 8), "float32")
    graph = "(float[8, 8] x) => (float[8, 8] y) { y = MatMul(x, w) }"
    return OnnxModel(onnx_models.write(tmp_path / "m.onnx", graph, w=weights))


@pytest.mark.parametrize("target", ["llvm", "opencl"])
def test_the_user_is_told_of_a_failure_even_from_the_cache(doomed, monkeypatch, capsys, target):
    monkeypatch.delenv(failures.STRICT)
    asked = request(doomed, target=target)
    first, again = build(asked), build(asked)
    assert again.cached
    (warning,) = first.warnings
    assert "a rule of the farm's compiler failed on its kernel" in warning
    assert "ZeroDivisionError at " in warning
    assert warning.endswith("a slip")
    assert again.warnings == explain(asked).warnings == (warning,)
    assert "in broken" in capsys.readouterr().err


@pytest.mark.parametrize("target", ["llvm", "opencl"])
def test_in_tests_a_failure_ends_the_build(doomed, target):
    with pytest.raises(BuildFailed, match="a slip"):
        build(request(doomed, target=target))


@pytest.mark.parametrize(
    ("left", "right"),
    [([2, 3, 5], None), ([2, 1, 3, 5], [4, 2, 5]), ([3, 5], [2, 4, 5]), ([5], [2, 4, 5])],
    ids=["itself", "both broadcast", "one matrix", "vector"],
)
def test_a_product_reads_any_transposed_operand_in_place(tmp_path, left, right):
    other = f", float{right} w" if right else ""
    shape = np.matmul(np.ones(left), np.ones(right or left).swapaxes(-1, -2)).shape
    graph = f"""(float{left} x{other}) => (float{list(shape)} y) {{
        t = Transpose <perm = [0, 2, 1]> ({"w" if right else "x"}) y = MatMul(x, t) }}"""
    artifact = verified(OnnxModel(onnx_models.write(tmp_path / "m.onnx", graph)), "naive")
    assert [kernel.name for kernel in artifact.kernels] == ["NT_matmul"]


@pytest.mark.parametrize(
    "graph",
    [
        "(float[3, 10] x) => (float[3, 10] y) { y = Softmax(x) }",
        "(float[6, 1] x, float[1, 8] w) => (float[6, 8] y) { y = MatMul(x, w) }",
        "(float[6, 4] x, float[4, 1] w) => (float[6, 4] y) { s = MatMul(x, w) y = Mul(s, x) }",
        "(float[1, 14, 40] x, float[134, 7, 5] w) => (float[1, 134, 36] y) { y = Conv <group = 2> (x, w) }",
    ],
    ids=["short softmax", "one term", "broadcast result", "a tile across groups"],
)
def test_malis_rule_takes_or_declines_a_kernel_without_failing(tmp_path, graph):
    artifact = built(OnnxModel(onnx_models.write(tmp_path / "m.onnx", graph)), MALI)
    with pocl_session() as pocl:
        pocl.verify(artifact)


@pytest.mark.parametrize(
    "place",
    [lambda i, j: (15 - i, j), lambda i, j: (tirx.min(i + 1, 15), j), lambda i, j: (0, j)],
    ids=["reversed", "shifted", "one row"],
)
def test_a_product_keeps_its_tiles_however_its_result_is_read(place):
    a, b = te.placeholder((16, 16)), te.placeholder((16, 16))
    sums = topi.nn.matmul(a, b)
    func = te.create_prim_func([a, b, te.compute((16, 16), lambda i, j: sums[place(i, j)] + 1)])
    assert cpu.schedule_kernel(func, resolve("llvm", None))[1].startswith("tiled sum")
    assert gpu.schedule_kernel(func, resolve(MALI, None), Schedule.DEFAULT)[1] == "mali-matmul"
