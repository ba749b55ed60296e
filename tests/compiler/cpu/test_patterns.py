import pytest

from farm import OnnxModel
from tests.compiler import onnx_models
from tests.compiler.cpu import patterns
from tests.compiler.running import verified


@pytest.mark.parametrize(
    "target", ["llvm", pytest.param({"kind": "llvm", "mcpu": "x86-64"}, id="sse", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("name", patterns.ALL)
def test_each_is_right_with_a_rule_for_every_kernel(tmp_path, name, target):
    artifact = verified(OnnxModel(patterns.write(tmp_path, name)), target=target)
    assert {kernel.concern for kernel in artifact.kernels} == {None}
    assert ("fused attention" in {kernel.rule for kernel in artifact.kernels}) == (name in patterns.ATTENTION)


def test_the_user_is_told_of_a_kernel_without_a_fast_rule_only_if_it_matters(tmp_path):
    def warnings(length):
        graph = f"(float[{length}] x) => (float[?] y, int64[?] i) {{ y, i = TopK(x, k) }}"
        return verified(OnnxModel(onnx_models.write(tmp_path / "m.onnx", graph, k=[length]))).warnings

    assert warnings(50) == ()
    assert "no fast rule fits its kernel topk" in warnings(200_000)[0]
