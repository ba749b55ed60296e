"""A model is verified at both ends of a range, on inputs that take other branches, and with its noise off."""

import numpy as np
import pytest

from farm import OnnxModel, SizeRange
from farm.core.errors import BuildFailed
from farm.core.runs.stages import Stages
from farm.core.runs.workload import Compute, Workload
from farm.workloads import models
from tests.compiler import onnx_models

BRANCHING = """(float[6] x) => (float[6] y) { s = ReduceSum <keepdims = 0> (x) c = Greater(s, limit)
    y = If(c) <then_branch = t () => (float[6] a) { a = Neg(x) },
               else_branch = e () => (float[6] b) { b = Abs(x) }> }"""
NOISY = """(float[n] x, float[2] scales) => (float[n] y, float[n] plain) {
    noise, gain = Split(scales) r = RandomNormalLike(x)
    s = Mul(r, noise) plain = Mul(x, gain) y = Add(plain, s) }"""


def case_of(tmp_path, graph, shapes=None, given=None, compute=Compute.FLOAT32, **weights):
    if given:
        np.savez(tmp_path / "in.npz", **given)
    file = onnx_models.write(tmp_path / "m.onnx", graph, **weights)
    workload = Workload("m", OnnxModel(file, shapes or {}, given and tmp_path / "in.npz"))
    with models.model_case(workload, Stages(), True, None, compute) as case:
        return case


@pytest.mark.parametrize("compute", [Compute.FLOAT32, Compute.FLOAT16, Compute.INT8])
def test_a_range_is_verified_at_its_ends_and_at_an_odd_size(tmp_path, compute):
    graph = "(float[n, 8] x) => (float[n, 4] y) { y = MatMul(x, w) }"
    case = case_of(tmp_path, graph, {"n": SizeRange(0, 40)}, compute=compute, w=(8, 4))
    assert (case.ranges, case.args[0].shape) == ({"n": (0, 40)}, (16, 8))
    assert [each.expected[0].shape for each in case.further] == [(0, 4), (40, 4), (17, 4)]
    assert [each.point for each in case.checks if each.is_timed] == ["least", "most"]
    assert case.signature.outputs[0].shape == ("n", 4)


def test_given_inputs_are_stretched_and_their_lengths_follow(tmp_path):
    graph = "(int64[1, n] ids, int64[1] lengths) => (int64[1, n] y) { y = Mul(ids, lengths) }"
    case = case_of(tmp_path, graph, {"n": SizeRange(2, 6)}, {"ids": [[5, 6, 7]], "lengths": [3]})
    found = {each.check.title: [array.tolist() for array in each.inputs] for each in case.further}
    assert found["at n=2"] == [[[5, 7]], [2]] and found["at n=6"] == [[[5, 5, 6, 6, 7, 7]], [6]]
    assert found["on its own inputs"] == [[[5, 6, 7]], [3]]


def test_an_end_that_the_model_cannot_take_is_named(tmp_path):
    graph = "(float[n] x) => (float[?, 2] y) { y = Reshape(x, pairs) }"
    with pytest.raises(BuildFailed, match="at n=9, the model cannot run"):
        case_of(tmp_path, graph, {"n": SizeRange(2, 9)}, pairs=np.int64([-1, 2]))


@pytest.mark.parametrize("limit", [-1, 1, 100])
def test_the_other_branch_is_taken(tmp_path, limit):
    case = case_of(tmp_path, BRANCHING, limit=np.float32(limit))
    (other,) = case.further
    assert (other.inputs[0].sum() > limit) != (case.inputs[0].sum() > limit)


def test_a_search_is_also_verified_with_no_hits(tmp_path):
    case = case_of(tmp_path, "(float[6] x) => (int64[1, ?] y) { r = Relu(x) y = NonZero(r) }")
    assert {(1, 0), (1, 6)} <= {each.expected[0].shape for each in case.further}


def test_a_model_that_decides_nothing_has_one_input(tmp_path):
    graph = "(float[2, 3] x) => (float[?, ?] y) { s = Shape(x) y = Reshape(x, s) }"
    assert not case_of(tmp_path, graph).further


def test_random_outputs_are_compared_with_only_the_noise_scaled_to_zero(tmp_path):
    case = case_of(tmp_path, NOISY, {"n": 5}, {"scales": np.float32([0.5, 2])})
    timed, quiet, seeded = case.further
    assert case.reference is None and timed.check.random == (0,) and not quiet.check.random
    assert quiet.inputs[1].tolist() == [0, 2] and np.array_equal(quiet.expected[0], 2 * case.inputs[0])
    assert seeded.check.is_seeded and not quiet.check.is_seeded and "noise scaled to 0" in case.warnings[0]
