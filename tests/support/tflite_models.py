"""Small TensorFlow Lite files that several tests share."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tests.support.tflite_writer import Writer

WEIGHTS = np.random.default_rng(0).uniform(-1, 1, (5, 3, 3, 4)).astype("float32")
_STEP = {"strideW": 1, "strideH": 1}
_RELU = {"fusedActivationFunction": schema.ActivationFunctionType.RELU}


def convolution(path):
    """[1, 9, 8, 4] to [1, 7, 6, 5], with WEIGHTS and a bias of one."""
    w = Writer()
    inputs = [
        w.input(1, 9, 8, 4, name="x"),
        w.constant(WEIGHTS, "float32"),
        w.constant(np.ones(5), "float32"),
    ]
    return w.write(path, w.op("CONV_2D", inputs, None, "Conv2D", padding=schema.Padding.VALID, **_STEP))


def in_int8(path):
    """A convolution, a depthwise one, a sum of the two, a pool and a dense layer, with scales by channel."""
    w = Writer("int8")

    def weighted(x, *shape, axis=0):
        return [x, weights := w.weights(*shape, axis=axis), w.bias(x, weights, shape[axis])]

    a = w.op("CONV_2D", weighted(w.input(1, 12, 12, 6), 16, 3, 3, 6), w.result(3), "Conv2D", **_STEP, **_RELU)
    b = w.op("DEPTHWISE_CONV_2D", weighted(a, 1, 3, 3, 16, axis=3), w.result(3), "DepthwiseConv2D", **_STEP)
    pool = {"strideW": 2, "strideH": 2, "filterWidth": 2, "filterHeight": 2}
    pooled = w.op("MAX_POOL_2D", [w.op("ADD", [a, b], w.result(4), "Add")], None, "Pool2D", **pool)
    flat = w.op("RESHAPE", [pooled], None, "Reshape", newShape=[1, 576])
    return w.write(path, w.op("FULLY_CONNECTED", weighted(flat, 40, 576), w.result(30), "FullyConnected"))


def places_without(path, value):
    """An output with a row for each of its input's 6 values that is not this one."""
    w = Writer()
    differs = w.op("NOT_EQUAL", [w.input(6, name="x"), w.constant([value], "float32")], w.tensor([6], "bool"))
    places, result = (w.tensor([1, 1], "int64", shapeSignature=[-1, 1]) for _ in range(2))
    return w.write(path, w.op("NEG", [w.op("WHERE", [differs], places)], result), with_shapes=False)


def two_signatures(path):
    """ "first" gives absolute values and "second" negates. They are listed in the other order."""
    w = Writer()
    result = w.op("ABS", [w.input(1, 8)])
    second = w.start_graph()
    w.end_graph(w.op("NEG", [w.input(1, 8)], w.tensor((1, 8))))
    w.end_graph(result)
    w.sign("second", second)
    w.sign("first", 0)
    return w.write(path, result)


def open_area(path):
    """A convolution that halves an image of any batch, height and width."""
    w = Writer()
    inputs = [
        w.input(1, 1, 1, 3, name="image", shapeSignature=[-1, -1, -1, 3]),
        w.floats(4, 3, 3, 3),
        w.floats(4),
    ]
    return w.write(path, w.op("CONV_2D", inputs, None, "Conv2D", strideW=2, strideH=2))


def running_sum(path):
    """It adds its input to a resource variable, which starts at 10, and gives the square of that."""
    w = Writer()

    def handle():
        return w.op(
            "VAR_HANDLE", [], w.tensor(dtype="resource"), "VarHandle", container="", sharedName="total"
        )

    setup = w.start_graph()
    w.op("ASSIGN_VARIABLE", [handle(), w.constant(np.full((1, 4), 10), "float32")], [])
    w.end_graph([])
    w.op("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=setup)
    before = w.op("READ_VARIABLE", [variable := handle()], w.tensor((1, 4)))
    w.op("ASSIGN_VARIABLE", [variable, w.op("ADD", [before, w.input(1, 4)], w.tensor((1, 4)), "Add")], [])
    after = w.op("READ_VARIABLE", [variable], w.tensor((1, 4)))
    return w.write(path, w.op("SQUARE", [after], w.tensor((1, 4))), with_shapes=False)


def untranslatable(path):
    w = Writer()
    inputs = [w.floats(3, 2), w.input(5)]
    return w.write(path, w.op("LSH_PROJECTION", inputs, w.tensor(dtype="int32"), "LSHProjection", type=2))
