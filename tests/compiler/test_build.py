from dataclasses import replace

import pytest
import tvm

from farm.compiler.explain import explain
from farm.compiler.pipeline import fused_kernels
from farm.compiler.targets import resolve
from farm.core.errors import OutOfMemory, Unsupported
from farm.core.runs.artifact import EXPECTED, LIBRARY
from farm.core.runs.workload import Conv2d, Matmul, PythonKernel, Tensor, UserFunction
from farm.engines.build import build
from farm.workloads import library, tensors
from tests.compiler.running import request

CONV = Conv2d(in_channels=8, out_channels=16, height=10, width=10)


def test_an_artifact_describes_itself():
    artifact = build(request(CONV))
    files = {file.name for file in artifact.bundle.files}
    assert LIBRARY in files and EXPECTED not in files
    assert artifact.args == (Tensor((1, 8, 10, 10)),)
    assert artifact.flops == 2 * 8 * 9 * 16 * 100
    assert artifact.largest_tensor_bytes == 4 * 16 * 100
    assert artifact.memory_bytes >= 4 * (8 * 100 + 16 * 100 + 8 * 16 * 9)
    assert {"fold", "schedule", "codegen", "link"} <= set(artifact.build_seconds)
    assert artifact.tvm_build.startswith(tvm.__version__)


def test_each_kernel_can_be_called_by_name():
    artifact = build(request(CONV))
    module = tvm.runtime.load_module(str(artifact.folder / LIBRARY))
    for kernel in artifact.kernels:
        *inputs, output = tensors.random_arrays(kernel.args)
        result = tvm.runtime.tensor(output)
        module.get_function(kernel.name, query_imports=True)(*map(tvm.runtime.tensor, inputs), result)
        assert (result.numpy() != output).all()


def test_fused_kernels_are_the_artifacts_kernels_before_scheduling():
    wanted = request(CONV)
    kernels = fused_kernels(wanted.workload, wanted.platform)
    assert [(name, calls) for name, (_, calls) in kernels.items()] == [
        (k.name, k.calls) for k in build(wanted).kernels
    ]
    assert not any("T.vectorized" in func.script() for func, _ in kernels.values())


@pytest.mark.parametrize("arch", ["x86_64", "aarch64"])
def test_the_library_is_linked_for_the_platform(arch):
    artifact = build(request(CONV, target={"kind": "llvm", "mtriple": f"{arch}-linux-gnu"}))
    assert library.architecture(artifact.folder / LIBRARY) == arch


def test_tensors_too_large_are_refused_with_both_sizes():
    with pytest.raises(OutOfMemory, match=r"take 11,175\.9 GiB.* has [\d,.]+ GiB available"):
        build(request(Matmul(m=10**6, n=10**6, k=10**6)))


def test_tuned_without_records_says_so():
    with pytest.raises(Unsupported, match=r"no tuning records.*farm tune"):
        build(request(CONV, "tuned"))


def test_explain_aggregates_passes_without_counting_nested_time_twice():
    explanation = explain(request(CONV), source=False)
    names = [entry.name for entry in explanation.passes]
    assert "FuseOps" in names and len(names) == len(set(names))
    assert 0 < sum(entry.seconds for entry in explanation.passes) < sum(explanation.build_seconds.values())
    assert explanation.kernels == build(request(CONV)).kernels
    assert explanation.source is None


@pytest.mark.parametrize(
    ("target", "word"), [("opencl", "__kernel"), ({"kind": "cuda", "arch": "sm_87"}, "__global__")]
)
def test_winograd_compiles_for_gpus(target, word):
    explanation = explain(
        request(Conv2d(in_channels=8, out_channels=8, algorithm="winograd"), target=target), source=True
    )
    assert word in explanation.source and "winograd_output" in explanation.source
    assert {kernel.concern for kernel in explanation.kernels} == {None}


def test_a_product_with_its_own_transpose_builds_for_a_gpu(tmp_path):
    (tmp_path / "gram.py").write_text(
        """
from tvm import relax

def build():
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType((8, 16), "float32"))
    with builder.function("main", [x]):
        builder.emit_func_output(builder.emit(relax.op.matmul(x, relax.op.permute_dims(x))))
    return builder.get()
"""
    )
    wanted = replace(
        request(PythonKernel(UserFunction(tmp_path / "gram.py", "build"))), platform=resolve("opencl", None)
    )
    assert explain(wanted).kernels[-1].args[-1] == Tensor((8, 8))
