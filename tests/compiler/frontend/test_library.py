from dataclasses import replace
from pathlib import Path

import pytest

from farm.core.errors import Unsupported
from farm.core.runs.artifact import EXPECTED, LIBRARY
from farm.core.runs.workload import Library, PythonKernel, Tensor, UserFunction
from farm.engines.build import build
from tests.compiler.running import request, verified


@pytest.fixture
def library():
    kernel = PythonKernel(UserFunction(Path(__file__).with_name("user_kernels.py"), "add"))
    return Library(build(request(kernel)).folder / LIBRARY, "main", (Tensor((64,)),) * 3)


def test_a_reference_takes_the_leading_arguments(library, tmp_path):
    (tmp_path / "reference.py").write_text("def add(a, b, scale=1): return (a + b) * scale")
    assert verified(replace(library, reference=UserFunction(tmp_path / "reference.py", "add"))).outputs == (
        2,
    )


def test_without_a_reference_it_is_unverified(library):
    artifact = build(request(library))
    assert artifact.reference is None
    assert not (artifact.folder / EXPECTED).exists()
    assert (artifact.folder / LIBRARY).read_bytes() == library.library.read_bytes()


def test_another_architecture_is_refused(library):
    with pytest.raises(Unsupported, match=r"is built for \w+, but the device is riscv64"):
        build(request(library, target={"kind": "llvm", "mtriple": "riscv64-linux-gnu"}))
