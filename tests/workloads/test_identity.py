import ast
import gc
import shutil
import sys

import onnx
import pytest

from farm import OnnxModel
from farm.core.errors import InputError
from farm.core.runs.workload import PythonKernel, UserFunction, Workload
from farm.workloads.identity import digest
from tests.compiler import onnx_models


def test_content_counts_and_names_do_not(tmp_path):
    first, second = tmp_path / "a.onnx", tmp_path / "b.onnx"
    first.write_bytes(b"one")
    shutil.copy(first, second)
    before = digest(Workload("a", OnnxModel(first, {"x": 1, "y": 2})))
    assert digest(Workload("b", OnnxModel(second, {"y": 2, "x": 1}))) == before
    assert digest(Workload("a", OnnxModel(first, {"x": 1, "y": 3}))) != before
    first.write_bytes(b"two")
    assert digest(Workload("a", OnnxModel(first, {"x": 1, "y": 2}))) != before


@pytest.mark.parametrize("name", ["weights", "w" * 200])
def test_external_data_counts(tmp_path, name):
    file = onnx_models.write(
        tmp_path / "m.onnx", "(float[400] x) => (float[400] y) { y = Add(x, w) }", w=(400,)
    )
    onnx.save(onnx.load(file), file, save_as_external_data=True, location=name)
    before = digest(Workload("m", OnnxModel(file)))
    (tmp_path / name).write_bytes(bytes(1600))
    assert digest(Workload("m", OnnxModel(file))) != before


def test_modules_beside_a_python_file_count(tmp_path):
    (tmp_path / "kernels.py").write_text("import numpy, shapes")
    (tmp_path / "shapes.py").write_text("import kernels\nfrom sizes import N")
    (tmp_path / "sizes.py").write_text("N = 1")
    workload = Workload("k", PythonKernel(UserFunction(tmp_path / "kernels.py", "build")))
    before = digest(workload)
    (tmp_path / "sizes.py").write_text("N = 2")
    assert digest(workload) != before


def test_a_missing_file_is_the_users_to_fix(tmp_path):
    with pytest.raises(InputError, match=r"^suite.yaml:2: cannot read .*gone.onnx"):
        digest(Workload("m", OnnxModel(tmp_path / "gone.onnx"), "suite.yaml:2"))


def test_another_parse_in_the_middle_of_ours_does_no_harm(tmp_path):
    """A collection is where another thread gets its chance, so a callback can stand in for that thread."""
    (script := tmp_path / "kernels.py").write_text("x = [1, 2, 3]\n" * 2000)
    workload = Workload("k", PythonKernel(UserFunction(script, "build")))
    before, interruptions = digest(workload), []

    def parse_once(*_):
        if not interruptions and sys._getframe(1).f_code is ast.parse.__code__:
            interruptions.append(ast.parse("1"))

    thresholds = gc.get_threshold()
    gc.set_threshold(700)
    gc.callbacks.append(parse_once)
    try:
        assert digest(workload) == before
    finally:
        gc.callbacks.remove(parse_once)
        gc.set_threshold(*thresholds)
    assert interruptions
