"""Small TensorFlow Lite files, written without TensorFlow."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

WEIGHTS = np.random.default_rng(0).uniform(-1, 1, (5, 3, 3, 4)).astype("float32")


def convolution(path):
    """[1, 9, 8, 4] to [1, 7, 6, 5], with WEIGHTS and a bias of one."""
    arrays = [None, WEIGHTS, np.ones(5, "float32"), None]
    shapes = [(1, 9, 8, 4), WEIGHTS.shape, (5,), (1, 7, 6, 5)]
    options = schema.Conv2DOptionsT(padding=schema.Padding.VALID, strideW=1, strideH=1)
    operator = schema.OperatorT(
        inputs=[0, 1, 2],
        outputs=[3],
        builtinOptionsType=schema.BuiltinOptions.Conv2DOptions,
        builtinOptions=options,
    )
    tensors = [
        schema.TensorT(shape=list(shapes[n]), buffer=n + 1, name=name) for n, name in enumerate("xwby")
    ]
    return _write(path, [schema.BuiltinOperator.CONV_2D], [operator], tensors, arrays)


def in_int8(path):
    """A convolution, a depthwise one, a sum of the two, a pool and a dense layer, with scales by channel."""
    generator, tensors, arrays = np.random.default_rng(0), [], []
    kinds, relu = schema.BuiltinOptions, {"fusedActivationFunction": schema.ActivationFunctionType.RELU}

    def tensor(shape, scale, zero=0, array=None, axis=0):
        scales = np.float32(np.atleast_1d(scale))
        parameters = schema.QuantizationParametersT(
            scale=scales, zeroPoint=[zero] * len(scales), quantizedDimension=axis
        )
        is_bias = array is not None and array.dtype == np.int32
        kind = schema.TensorType.INT32 if is_bias else schema.TensorType.INT8
        number = len(tensors)
        tensors.append(
            schema.TensorT(
                shape=list(shape), type=kind, buffer=number + 1, name=f"t{number}", quantization=parameters
            )
        )
        arrays.append(array)
        return number

    def weighted(x, shape, axis):
        scales = generator.uniform(0.002, 0.004, shape[axis]).astype("float32")
        weights = tensor(shape, scales, 0, generator.integers(-127, 128, shape, np.int8), axis)
        bias = generator.integers(-2000, 2000, shape[axis], np.int32)
        return [x, weights, tensor(bias.shape, scales * tensors[x].quantization.scale, 0, bias)]

    window = {"padding": schema.Padding.SAME, "strideW": 1, "strideH": 1}
    x, a = tensor((1, 12, 12, 6), 0.2, 3), tensor((1, 12, 12, 16), 0.02, -128)
    b, c = tensor((1, 12, 12, 16), 0.03, 5), tensor((1, 12, 12, 16), 0.05, -20)
    d, flat = tensor((1, 6, 6, 16), 0.05, -20), tensor((1, 576), 0.05, -20)
    pool = schema.Pool2DOptionsT(schema.Padding.VALID, 2, 2, 2, 2)
    steps = {
        "CONV_2D": (weighted(x, (16, 3, 3, 6), 0), a, schema.Conv2DOptionsT(**window, **relu)),
        "DEPTHWISE_CONV_2D": (
            weighted(a, (1, 3, 3, 16), 3),
            b,
            schema.DepthwiseConv2DOptionsT(**window, depthMultiplier=1),
        ),
        "ADD": ([a, b], c, schema.AddOptionsT()),
        "MAX_POOL_2D": ([c], d, pool),
        "RESHAPE": ([d], flat, schema.ReshapeOptionsT([1, 576])),
        "FULLY_CONNECTED": (
            weighted(flat, (40, 576), 0),
            tensor((1, 40), 0.3, 2),
            schema.FullyConnectedOptionsT(),
        ),
    }
    operators = [
        schema.OperatorT(number, inputs, [output], getattr(kinds, type(options).__name__[:-1]), options)
        for number, (inputs, output, options) in enumerate(steps.values())
    ]
    return _write(path, [getattr(schema.BuiltinOperator, name) for name in steps], operators, tensors, arrays)


def places_without(path, value):
    """An output with a row for each of its input's 6 values that is not this one."""
    kinds, known = schema.TensorType, schema.BuiltinOperator
    described = [([6], kinds.FLOAT32), ([1], kinds.FLOAT32), ([6], kinds.BOOL), *[([1, 1], kinds.INT64)] * 2]
    tensors = [
        schema.TensorT(shape=shape, type=kind, buffer=n + 1, name="xvepy"[n])
        for n, (shape, kind) in enumerate(described)
    ]
    tensors[3].shapeSignature = tensors[4].shapeSignature = [-1, 1]
    operators = [
        schema.OperatorT(0, [0, 1], [2]),
        schema.OperatorT(1, [2], [3]),
        schema.OperatorT(2, [3], [4]),
    ]
    arrays = [None, np.float32([value]), None, None, None]
    return _write(path, [known.NOT_EQUAL, known.WHERE, known.NEG], operators, tensors, arrays)


def _write(path, codes, operators, tensors, arrays):
    model = schema.ModelT(
        version=3,
        operatorCodes=[schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code) for code in codes],
        subgraphs=[schema.SubGraphT(tensors, inputs=[0], outputs=operators[-1].outputs, operators=operators)],
        buffers=[
            schema.BufferT(data=None if array is None else array.view(np.uint8).ravel())
            for array in (None, *arrays)
        ],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
    return path
