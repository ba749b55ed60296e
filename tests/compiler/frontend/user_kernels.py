"""What users give as `python` workloads and references."""

import tvm
from tvm import s_tir, te
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T


def output_first():
    a, b = te.placeholder((40, 24), name="a"), te.placeholder((24, 32), name="b")
    k = te.reduce_axis((0, 24), "k")
    c = te.compute((40, 32), lambda i, j: te.sum(a[i, k] * b[k, j], k), "c")
    return te.create_prim_func([c, a, b])


def product(a, b):
    return a @ b


def wrong_shape(a, b):
    return a


def scheduled():
    sch = tvm.s_tir.Schedule(output_first())
    sch.split(sch.get_loops(sch.get_sblock("c"))[0], [None, 4])
    return sch.mod


def bound_to_threads():
    sch = tvm.s_tir.Schedule(output_first())
    sch.bind(sch.get_loops(sch.get_sblock("c"))[0], "threadIdx.x")
    return sch.mod


def in_place():
    @T.prim_func(s_tir=True)
    def accumulate(total: T.Buffer((8,), "int32"), step: T.Buffer((8,), "int32")):
        for i in range(8):
            total[i] = total[i] + step[i]

    return accumulate


def crashes():
    @T.prim_func(s_tir=True)
    def crash(out: T.Buffer((1,), "int32")):
        out[0] = T.call_extern("int32", "raise", 9)

    return crash


def graph():
    @I.ir_module
    class Module:
        @R.function
        def forward(x: R.Tensor((6, 8), "float32"), w: R.Tensor((8, 16), "float32")):
            y = R.nn.relu(R.matmul(x, w))
            return (y, R.nn.softmax(y))

    return Module


def symbolic():
    a = te.placeholder((te.var("n"),))
    return te.create_prim_func([a, te.compute(a.shape, lambda i: a[i] + 1)])


def returns_nothing():
    pass


def raises():
    raise ValueError("no kernel today")


def add():
    a, b = te.placeholder((64,), name="a"), te.placeholder((64,), name="b")
    return te.create_prim_func([a, b, te.compute((64,), lambda i: a[i] + b[i])])


def relu(vectorized=False):
    x = te.placeholder((16,), "float32")
    sch = s_tir.Schedule(te.create_prim_func([x, te.compute((16,), lambda i: te.max(x[i], 0.0), "relu")]))
    if vectorized:
        sch.vectorize(*sch.get_loops(sch.get_sblock("relu")))
    return sch.mod["main"]


def scheduled_relu():
    return relu(vectorized=True)
