"""Kernels for the GPU tests. Those without threads are the farm's to schedule."""

import numpy as np
from tvm import relax, te
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T


def increment(threads, blocks=2):
    @T.prim_func(s_tir=True)
    def main(a: T.Buffer((blocks, threads), "float32"), b: T.Buffer((blocks, threads), "float32")):
        for block in T.thread_binding(blocks, "blockIdx.x"):
            for thread in T.thread_binding(threads, "threadIdx.x"):
                b[block, thread] = a[block, thread] + T.float32(1)

    return main


def tiny():
    return increment(1, 1)


def too_wide():
    return increment(8192)


@T.prim_func(s_tir=True)
def scalars_and_axes(
    out: T.Buffer((2, 3, 4, 5), "float64"), small: T.int32, large: T.int64, single: T.float32, wide: T.float64
):
    T.func_attr({"global_symbol": "main"})
    for w in T.thread_binding(2, "blockIdx.z"):
        for x in T.thread_binding(3, "blockIdx.x"):
            for y in T.thread_binding(4, "threadIdx.y"):
                for z in T.thread_binding(5, "threadIdx.x"):
                    place = T.Cast("float64", ((w * 3 + x) * 4 + y) * 5 + z)
                    whole = T.Cast("float64", small) + T.Cast("float64", large)
                    out[w, x, y, z] = place + whole + T.Cast("float64", single) + wide


def reverse_rows(scope, width):
    """Each of two work groups stages `width` floats."""

    @T.prim_func(s_tir=True)
    def main(a: T.Buffer((2, width), "float32"), b: T.Buffer((2, width), "float32")):
        for row in T.thread_binding(2, "blockIdx.x"):
            with T.sblock("row"):
                staged = T.sblock_alloc_buffer((width,), "float32", scope=scope)
                for thread in T.thread_binding(32, "threadIdx.x"):
                    for step in range(width // 32):
                        staged[step * 32 + thread] = a[row, step * 32 + thread]
                for thread in T.thread_binding(32, "threadIdx.x"):
                    for step in range(width // 32):
                        b[row, step * 32 + thread] = staged[width - 1 - step * 32 - thread]

    return main


def through_workspace(size):
    """Two kernels, with `size` floats of workspace between them."""

    @T.prim_func(s_tir=True)
    def main(a: T.Buffer((32,), "float32"), b: T.Buffer((32,), "float32")):
        between = T.sblock_alloc_buffer((size,), "float32")
        for block in T.thread_binding(size // 32, "blockIdx.x"):
            for thread in T.thread_binding(32, "threadIdx.x"):
                between[block * 32 + thread] = a[thread] * T.float32(2)
        for thread in T.thread_binding(32, "threadIdx.x"):
            b[thread] = between[size - 1 - thread] + between[thread]

    return main


def huge_workspace():
    """Its arguments are small, but the stage between them has 2^36 floats."""
    return through_workspace(T.int64(2**36))


@T.prim_func(s_tir=True)
def running_sum(a: T.Buffer((100,), "float32"), b: T.Buffer((100,), "float32")):
    b[0] = a[0]
    for i in range(1, 100):
        b[i] = b[i - 1] + a[i]


def centred_rows():
    a = te.placeholder((9, 300), name="a")
    column = te.reduce_axis((0, 300))
    sums = te.compute((9,), lambda i: te.sum(a[i, column], axis=column), name="sums")
    return te.create_prim_func([a, te.compute(a.shape, lambda i, j: a[i, j] - sums[i] / 300.0, name="out")])


def small_network():
    """Every kind of layer that ResNet has, and a softmax."""
    random = np.random.default_rng(0)

    def weights(*shape):
        return relax.const(random.normal(0, 0.2, shape).astype("float32"))

    first, bias, second, classes = weights(8, 3, 3, 3), weights(8, 1, 1), weights(8, 8, 1, 1), weights(8, 10)

    @I.ir_module
    class Network:
        @R.function
        def main(image: R.Tensor((1, 3, 16, 16), "float32")):
            with R.dataflow():
                features = R.nn.relu(R.add(R.nn.conv2d(image, first, padding=1), bias))
                pooled = R.nn.max_pool2d(features, pool_size=2, strides=2)
                joined = R.nn.relu(R.add(R.nn.conv2d(pooled, second), pooled))
                scores = R.nn.softmax(R.matmul(R.mean(joined, axis=[2, 3]), classes))
                R.output(scores)
            return scores

    return Network


def attention_pieces():
    """Layers that are neither convolutions nor plain products, several of them with integers."""

    @I.ir_module
    class Pieces:
        @R.function
        def main(x: R.Tensor((2, 12, 80), "float32"), scale: R.Tensor((80,), "float32")):
            with R.dataflow():
                normal = R.nn.layer_norm(x, scale, scale, axes=[-1])
                scores = R.nn.gelu(R.matmul(x, R.permute_dims(normal, [0, 2, 1])) / R.const(80.0))
                mixed = R.matmul(R.nn.softmax(scores), x)
                best = R.argmax(x, axis=-1)
                outputs = (mixed, best, R.take(scale, R.reshape(best, (24,)), axis=0), R.sum(R.abs(x)))
                R.output(outputs)
            return outputs

    return Pieces


def huge_output():
    """4 GiB. Its threads use shared memory, so the controller computes no reference of that size."""

    @T.prim_func(s_tir=True)
    def main(out: T.Buffer((2**25, 32), "float32")):
        for block in T.thread_binding(2**25, "blockIdx.x"):
            with T.sblock("row"):
                staged = T.sblock_alloc_buffer((32,), "float32", scope="shared")
                for thread in T.thread_binding(32, "threadIdx.x"):
                    staged[thread] = T.float32(1)
                    out[block, thread] = staged[31 - thread]

    return main


def overrun():
    """Its last thread writes one value past the output."""

    @T.prim_func(s_tir=True)
    def kernel(a: T.Buffer((31,), "float32"), b: T.Buffer((31,), "float32")):
        for i in T.thread_binding(32, thread="threadIdx.x"):
            b[i] = a[T.min(i, 30)]

    return kernel


def same(a):
    return a


def transformer(dtype="float32"):
    """One encoder layer, with its normalisation and GELU spelled out as exporters do."""
    random, tokens, width, heads = np.random.default_rng(0), 24, 64, 4
    builder, op = relax.BlockBuilder(), relax.op

    def number(value):
        return relax.const(value, dtype)

    def linear(x, inputs, outputs):
        weights, bias = (random.normal(0, inputs**-0.5, shape) for shape in ((inputs, outputs), outputs))
        return op.add(op.matmul(x, number(weights.astype(dtype))), number(bias.astype(dtype)))

    def normalised(x):
        x = builder.emit(x)
        centred = builder.emit(op.subtract(x, op.mean(x, -1, keepdims=True)))
        variance = op.mean(op.power(centred, number(2)), -1, keepdims=True)
        return builder.emit(op.divide(centred, op.sqrt(op.add(variance, number(1e-3)))))

    x = relax.Var("x", relax.TensorType((1, tokens, width), dtype))
    with builder.function("main", [x]):
        with builder.dataflow():
            query, key, value = (
                op.permute_dims(
                    op.reshape(builder.emit(linear(x, width, width)), (1, tokens, heads, 16)), order
                )
                for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
            )
            mixed = op.matmul(op.nn.softmax(op.divide(op.matmul(query, key), number(4))), value)
            joined = op.reshape(builder.emit(op.permute_dims(mixed, [0, 2, 1, 3])), (1, tokens, width))
            middle = normalised(op.add(x, linear(joined, width, width)))
            wide = builder.emit(linear(middle, width, 4 * width))
            gate = op.add(op.erf(op.divide(wide, number(2**0.5))), number(1))
            active = op.multiply(op.multiply(wide, number(0.5)), gate)
            output = builder.emit_output(normalised(op.add(middle, linear(active, 4 * width, width))))
        builder.emit_func_output(output)
    return builder.get()


def half_transformer():
    return transformer("float16")


def two_stagings(width):
    """Reverses a row twice, each time through dynamic shared memory of its own."""

    @T.prim_func(s_tir=True)
    def main(a: T.Buffer((width,), "float32"), b: T.Buffer((width,), "float32")):
        for thread in T.thread_binding(32, "threadIdx.x"):
            first = T.alloc_buffer((width,), "float32", scope="shared.dyn")
            second = T.alloc_buffer((width,), "float32", scope="shared.dyn")
            for step in range(width // 32):
                first[step * 32 + thread] = a[step * 32 + thread]
            for step in range(width // 32):
                b[step * 32 + thread] = first[width - 1 - step * 32 - thread]
            for step in range(width // 32):
                second[step * 32 + thread] = b[step * 32 + thread]
            for step in range(width // 32):
                b[step * 32 + thread] = second[width - 1 - step * 32 - thread]

    return main


@T.prim_func(s_tir=True)
def copies_unless_done(a: T.Buffer((2, 4), "float32"), b: T.Buffer((2, 4), "float32")):
    for block in T.thread_binding(2, "blockIdx.x"):
        for thread in T.thread_binding(4, "threadIdx.x"):
            if b[block, thread] != a[block, thread]:
                b[block, thread] = T.float32(100)
                for _ in range(200_000):
                    b[block, thread] = b[block, thread] * T.float32(0.5) + T.float32(1)
                b[block, thread] = a[block, thread] * T.min(b[block, thread], T.float32(1))


@T.prim_func(s_tir=True)
def halves(a: T.Buffer((2, 4), "float32")):
    for block in T.thread_binding(2, "blockIdx.x"):
        for thread in T.thread_binding(4, "threadIdx.x"):
            a[block, thread] = a[block, thread] * T.float32(0.5)
