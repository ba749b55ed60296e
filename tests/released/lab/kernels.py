from tvm import te


def double():
    a = te.placeholder((64,), "float32", name="a")
    return te.create_prim_func([a, te.compute((64,), lambda i: a[i] * 2.0, name="b")])


def twice(a):
    return a * 2


def thrice(a):
    return a * 3
