"""Small float models, and the forms that onnxruntime's quantisers give them."""

import numpy as np
import onnx

from farm.workloads import onnx_runtime
from tests.compiler import onnx_models

CONVOLUTIONS = """(float[1, {channels}, {size}, {size}] x) => (float[1, {channels}, {size}, {size}] y) {{
    a = Conv<pads = [1, 1, 1, 1]>(x, w0, b0)  ra = Relu(a)
    b = Conv<pads = [1, 1, 1, 1]>(ra, w1, b1) rb = Relu(b)
    c = Conv<pads = [1, 1, 1, 1]>(rb, w2, b2) rc = Relu(c)
    d = Conv<pads = [1, 1, 1, 1]>(rc, w3, b3) y = Relu(d) }}"""
MIXED = """(float[2, 3, 19, 17] x) => (float[2, 5, 5, 37] y) {
    a = Conv<pads = [1, 2, 1, 0], strides = [2, 2]>(x, stem, bias)  ra = Relu(a)
    b = Conv<pads = [1, 1, 1, 1], group = 24>(ra, depthwise, bias)  rb = Clip(b, low, high)
    c = Conv<pads = [2, 2, 2, 2], dilations = [2, 2], group = 3>(rb, grouped)
    sum = Add(c, ra)  p = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]>(sum)
    d = Conv(p, pointwise)  e = Concat<axis = 1>(d, p)  t = Transpose<perm = [0, 2, 3, 1]>(e)
    m = MatMul(t, matrix)  y = Add(m, last) }"""
PRODUCTS = """(float[{rows}, {width}] x) => (float[{rows}, {width}] y) {{
    a = MatMul(x, w0)  na = LayerNormalization(a, gain)
    b = MatMul(na, w1) nb = LayerNormalization(b, gain)
    c = MatMul(nb, w2) nc = LayerNormalization(c, gain)
    d = Gemm<transB = 1>(nc, w3, gain) y = LayerNormalization(d, gain) }}"""


def weights(*shape, seed=0):
    spread = (2 / np.prod(shape[1:] or 100)) ** 0.5
    return np.random.default_rng(seed).normal(0, spread, shape).astype("float32")


def convolutions(folder, channels=32, size=14):
    filters = {f"w{n}": weights(channels, channels, 3, 3, seed=n) for n in range(4)}
    biases = {f"b{n}": weights(channels, seed=n) for n in range(4)}
    graph = CONVOLUTIONS.format(channels=channels, size=size)
    return onnx_models.write(folder / "convolutions.onnx", graph, **filters, **biases)


def mixed(folder):
    shapes = {"stem": (24, 3, 3, 3), "bias": (24,), "depthwise": (24, 1, 3, 3), "grouped": (24, 8, 3, 3)}
    shapes |= {"pointwise": (13, 24, 1, 1), "matrix": (37, 37), "last": (37,)}
    arrays = {name: weights(*shape) for name, shape in shapes.items()}
    return onnx_models.write(folder / "mixed.onnx", MIXED, **arrays, low=np.float32(0), high=np.float32(1.5))


def products(folder, rows=9, width=64):
    matrices = {f"w{n}": weights(width, width, seed=n) for n in range(4)}
    graph = PRODUCTS.format(rows=rows, width=width)
    return onnx_models.write(folder / "products.onnx", graph, **matrices, gain=1 + weights(width))


class Reader:
    def __init__(self, path):
        (declared,) = onnx.load(path).graph.input
        shape = [size.dim_value for size in declared.type.tensor_type.shape.dim]
        self.feeds = iter([{"x": np.random.default_rng(5).uniform(-1, 1, shape).astype("float32")}])

    def get_next(self):
        return next(self.feeds, None)


def static(path, form="QDQ", activations="QInt8", weights="QInt8", per_channel=False):
    tool, result = onnx_runtime.imported("onnxruntime.quantization"), path.with_suffix(".static.onnx")
    types = {"activation_type": tool.QuantType[activations], "weight_type": tool.QuantType[weights]}
    tool.quantize_static(path, result, Reader(path), tool.QuantFormat[form], per_channel=per_channel, **types)
    return result


def dynamic(path, weights="QInt8", per_channel=False):
    tool, result = onnx_runtime.imported("onnxruntime.quantization"), path.with_suffix(".dynamic.onnx")
    tool.quantize_dynamic(path, result, per_channel=per_channel, weight_type=tool.QuantType[weights])
    return result


def in_bits(folder, rows, k=72, n=100, bits=4, zeros=False, level=0):
    generator, blocks = np.random.default_rng(0), -(-k // 32)
    graph = f"""(float[1, {rows}, {k}] x) => (float[1, {rows}, {n}] y) {{
        y = com.microsoft.MatMulNBits
            <K = {k}, N = {n}, bits = {bits}, block_size = 32, accuracy_level = {level}>
            (x, packed, scales{", zeros" * zeros}) }}"""
    arrays = {"packed": generator.integers(0, 256, (n, blocks, 4 * bits), np.uint8), "scales": (n, blocks)}
    arrays |= {"zeros": generator.integers(0, 256, (n, -(-blocks * bits // 8)), np.uint8)} if zeros else {}
    return onnx_models.write(folder / "bits.onnx", graph, domains=["com.microsoft"], **arrays)
