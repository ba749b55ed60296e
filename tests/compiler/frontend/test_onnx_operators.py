"""Uses of operators that ONNX's own tests leave out, against onnxruntime."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from farm import OnnxModel
from farm.engines.build import build
from tests.compiler import onnx_models
from tests.compiler.running import expected, request, run, verified

IMAGE = "(float[1, 2, 5, 7] x) => (float[?, ?, ?, ?] y)"
TOKENS = "(float[2, 7, 32] x) => (float[?, ?, ?] y)"
SCALES = np.float32([1, 1, 1.5, 1.5])


def model(folder, graph, inputs=None, **weights):
    file = onnx_models.write(folder / "m.onnx", graph, **weights)
    if inputs is None:
        return OnnxModel(file)
    np.savez(folder / "in.npz", **inputs)
    return OnnxModel(file, inputs=folder / "in.npz")


@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
def test_a_resize_goes_by_its_scales_and_not_by_the_rounded_sizes(tmp_path, mode):
    artifact = verified(model(tmp_path, f'{IMAGE} {{ y = Resize <mode = "{mode}"> (x, , s) }}', s=SCALES))
    assert expected(artifact)[0].shape == (1, 2, 7, 10)


@pytest.mark.parametrize("size", [9, 10, 12])
def test_a_transposed_convolution_has_the_shape_that_it_names(tmp_path, size):
    graph = f"""(float[1, 2, 5, 5] x) => (float[?, ?, ?, ?] y) {{
        y = ConvTranspose <strides = [2, 2], output_shape = [{size}, {size}]> (x, w) }}"""
    assert expected(verified(model(tmp_path, graph, w=(2, 2, 4, 4))))[0].shape == (1, 2, size, size)


def test_an_input_gives_the_shape_of_each_call(tmp_path):
    graph = "(float[2, 6] x, int64[2] shape) => (float[?, ?] y) { r = Reshape(x, shape) y = Softmax(r) }"
    artifact, x = verified(model(tmp_path, graph, {"shape": [3, 4]})), np.ones((2, 6), "float32")
    shapes = [run(artifact, [x, np.int64(shape)])[0].shape for shape in ([3, 4], [-1, 2], [0, -1])]
    assert shapes == [(3, 4), (6, 2), (2, 6)]
    with pytest.raises(ValueError, match=r"Reshape.*another number of elements"):
        run(artifact, [x, np.int64([5, 5])])


@pytest.mark.parametrize(
    ("opset", "start"),
    [(9, "y, a, b, d, e = BatchNormalization"), (15, "y, a, b = BatchNormalization<training_mode = 1>")],
)
def test_a_batch_norm_in_training_goes_by_its_batch(tmp_path, opset, start):
    graph = f"""(float[2, 3, 4, 5] x) => (float[2, 3, 4, 5] y, float[3] a, float[3] b) {{
        k = Conv(x, w)  {start}(k, scale, bias, mean, variance) }}"""
    fresh = {"scale": 1, "bias": 0, "mean": 0, "variance": 1}
    weights = {name: np.full(3, value, "f") for name, value in fresh.items()}
    y = expected(verified(model(tmp_path, graph, opset=opset, w=(3, 3, 1, 1), **weights)))[0]
    np.testing.assert_allclose(y.std((0, 2, 3)), 1, 1e-3)


@pytest.mark.parametrize("other", ["y = Neg(s)", "y = Upsample(s, scales)"])
@pytest.mark.parametrize("axis", [0, 1])
def test_the_old_scatter_takes_fewer_indices_than_data(tmp_path, axis, other):
    graph = f"""(float[3, 5] x, int64[2, 2] i, float[2, 2] u) => (float[?, ?] y) {{
        s = Scatter<axis = {axis}>(x, i, u)  {other} }}"""
    verified(model(tmp_path, graph, {"i": np.array([[1, 2], [0, 1]])}, opset=9, scales=np.float32([1, 2])))


def test_the_mean_of_a_whole_tensor_is_summed_in_vectors(tmp_path):
    artifact = verified(
        model(tmp_path, "(float[3, 64] x) => (float y) { y = ReduceMean <keepdims = 0> (x) }")
    )
    assert "vector sum" in artifact.kernels[0].rule


def test_an_empty_tensor_is_joined_and_returned(tmp_path):
    graph = """(float[6] x) => (float[?] y, float[?] e) {
        e = Slice(x, one, four, zero, back) y = Concat <axis = 0> (e, x) }"""
    artifact = verified(model(tmp_path, graph, one=[1], four=[4], zero=[0], back=[-1]))
    assert [each.shape for each in expected(artifact)] == [(6,), (0,)]


LOOP = """(float[4] x) => (float[4] y, float[?, 4] all) {
    y, all = Loop(rounds, , x) <body = b (int64 i, bool c, float[4] v) => (bool d, float[4] w, float[4] s) {
        d = Identity(c) w = Tanh(v) s = Neg(w) }> }"""


def test_a_loop_is_unrolled(tmp_path):
    assert expected(verified(model(tmp_path, LOOP, rounds=3)))[1].shape == (3, 4)


def test_a_very_long_loop_runs_on_the_device(tmp_path):
    assert expected(verified(model(tmp_path, LOOP, rounds=30_000)))[1].shape == (30_000, 4)


def test_a_random_model_is_verified_only_if_its_noise_does_not_reach_the_output(tmp_path):
    graph = "(float[8] x, float s) => (float[8] y) { n = RandomNormalLike(x) m = Mul(n, s) y = Add(x, m) }"
    assert verified(model(tmp_path, graph, {"s": 0})).reference
    noisy = build(request(model(tmp_path, graph, {"s": 1})))
    assert noisy.reference is None and "random" in noisy.warnings[0]


MASK = np.int32([[1] * 7, [1] * 4 + [0] * 3])
TABLES = {"cos": (16, 4), "sin": (16, 4)}
NORM = {"g": (32,), "b": (32,)}
MICROSOFT = {
    "Attention": ("y = $ <num_heads = 4> (x, w, b, m)", {"w": (32, 96), "b": (96,), "m": MASK}),
    "Attention, causal": ("y = $ <num_heads = 2, unidirectional = 1> (x, w, b)", {"w": (32, 96), "b": (96,)}),
    "MultiHeadAttention": (
        "y = $ <num_heads = 4> (x, k, v, b, m)",
        {"k": (2, 7, 32), "v": (2, 7, 32), "b": (96,), "m": np.int32([7, 3])},
    ),
    "GroupQueryAttention": (
        "y, pk, pv = $ <num_heads = 2, kv_num_heads = 1, do_rotary = 1> (x, k, v, , , last, total, cos, sin)",
        {"k": (2, 7, 16), "v": (2, 7, 16), "last": np.int32([6, 6]), "total": np.int32(7)}
        | {"cos": (16, 8), "sin": (16, 8)},
    ),
    "RotaryEmbedding": ("y = $ <num_heads = 4> (x, p, cos, sin)", {"p": [3], **TABLES}),
    "RotaryEmbedding, interleaved": ("y = $ <interleaved = 1> (x, p, cos, sin)", {"p": [0], **TABLES}),
    "SkipLayerNormalization": ("y = $(x, s, g, b, b)", {"s": (2, 7, 32), **NORM}),
    "SkipSimplifiedLayerNormalization": ("y = $(x, s, g)", {"s": (2, 7, 32), **NORM}),
    "EmbedLayerNormalization": (
        "p = Greater(x, zero) c = Cast <to = 6> (p) i = ReduceMax <axes = [2], keepdims = 0> (c)"
        "y, n = $(i, m, words, places, words, g, b, m)",
        {"zero": np.float32(0.95), "words": (2, 32), "places": (9, 32), "m": MASK, **NORM},
    ),
    "BiasGelu": ("g = $(x, b) f = com.microsoft.FastGelu(g, b) y = com.microsoft.QuickGelu(f)", {"b": (32,)}),
    "FusedMatMul": ("y = $ <transB = 1, alpha = 0.5> (x, x)", {}),
}


@pytest.mark.parametrize("name", MICROSOFT)
def test_the_operators_that_onnxruntimes_optimiser_writes(tmp_path, name):
    body, weights = MICROSOFT[name]
    body = body.replace("$", f"com.microsoft.{name.partition(',')[0]}")
    definition = model(tmp_path, f"{TOKENS} {{ {body} }}", **weights)
    written = onnx.load(definition.onnx)
    written.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    onnx.save(written, definition.onnx)
    assert verified(definition).reference.source == "onnxruntime"


@pytest.mark.slow
def test_a_voice_with_random_operators_and_lengths_that_depend_on_the_data(tmp_path):
    from huggingface_hub import hf_hub_download

    file = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    phonemes = [[1, 0, 20, 0, 59, 0, 24, 0, 120, 0, 27, 0, 100, 0, 2]]
    np.savez(tmp_path / "in.npz", input=phonemes, input_lengths=[15], scales=[0, 1, 0])
    assert verified(OnnxModel(Path(file), inputs=tmp_path / "in.npz")).reference
