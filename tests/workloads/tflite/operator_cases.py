"""A small model for each TFLite operator, with options that the writer's seed picks."""

import functools
import struct

import numpy as np
from ai_edge_litert import schema_py_generated as schema

FLOAT = ("float32",)
NUMBERS = ("float32", "int32")
BYTES = ("float32", "int8", "uint8")
SIGNED = ("float32", "int8", "int16")
QUANTIZED = (*BYTES, "int16")
TANH = schema.ActivationFunctionType.TANH

CASES = {}
"""Each name starts with the operator's, and gives what writes the model and the types that it is tried in."""


def case(names, dtypes=FLOAT):
    def add(write):
        for name in names.split():
            CASES[name] = functools.partial(write, kind=name.partition("/")[0]), dtypes
        return write

    return add


def activation(w):
    return {"fusedActivationFunction": w.number(0, 3)}


def image(w, channels=None):
    return w.input(w.number(1, 2), w.number(7, 10), w.number(7, 10), channels or w.number(1, 5))


def shape(w, tensor):
    return w.graph.tensors[tensor].shape


def window(w, axes="HW", dilates=False):
    found = {"padding": w.number(0, 1), **{f"stride{axis}": w.number(1, 3) for axis in axes}}
    return found | {f"dilation{axis}Factor": w.number(1, 2) for axis in axes if dilates}


def fixed(w, scale, zero):
    """Return an output with the scale that an operator demands, given as for int8."""
    demanded = {"int8": (scale, zero), "uint8": (scale, zero + 128), "int16": (2.0**-15, 0)}
    return w.tensor(scales=demanded.get(w.dtype))


@case("CEIL FLOOR ROUND NEG SIGN COS SIN SQUARE ZEROS_LIKE")
@case("ABS EXP", SIGNED)
@case("ELU", ("float32", "int8"))
@case("HARD_SWISH RELU_0_TO_1 RELU_N1_TO_1", BYTES)
@case("RELU RELU6", QUANTIZED)
def _(w, kind):
    return w.op(
        kind, [w.input(3, 17, low=-4, high=4 if kind == "EXP" else 8)], w.result(60 if kind == "EXP" else 8)
    )


@case("LOG RSQRT", SIGNED)
@case("SQRT")
def _(w, kind):
    return w.op(kind, [w.input(3, 17, low=0.5, high=4)], w.result(2))


@case("LOGISTIC TANH", QUANTIZED)
def _(w, kind):
    return w.op(
        kind, [w.input(40, low=-5, high=5)], fixed(w, *((1 / 128, 0) if kind == "TANH" else (1 / 256, -128)))
    )


@case("GELU", BYTES)
def _(w, kind):
    return w.op(kind, [w.input(40, low=-4, high=4)], w.result(4), "Gelu", approximate=w.pick(False, True))


@case("LEAKY_RELU", QUANTIZED)
def _(w, kind):
    return w.op(kind, [w.input(40)], w.result(), "LeakyRelu", alpha=w.pick(0.1, 0.3))


@case("PRELU", BYTES)
def _(w, kind):
    return w.op(kind, [image(w, 4), w.weights(*w.pick((4,), (1, 1, 4)))], w.result())


@case("ADD SUB MUL", (*QUANTIZED, "int32"))
@case("DIV", NUMBERS)
def _(w, kind):
    inputs = [w.input(2, 3, 4, 5), w.input(*w.pick((2, 3, 4, 5), (5,), (3, 1, 1), ()), low=0.2)]
    return w.op(kind, inputs, w.result(2), kind.title(), **activation(w))


@case("SQUARED_DIFFERENCE", ("float32", "int8", "int32"))
@case("POW")
def _(w, kind):
    return w.op(kind, [w.input(3, 8, low=0.1), w.input(8)], w.result(4))


@case("MAXIMUM MINIMUM", (*QUANTIZED, "int32"))
@case("ADD_N", NUMBERS)
@case("ATAN2 STABLEHLO_ADD STABLEHLO_MULTIPLY STABLEHLO_MAXIMUM STABLEHLO_MINIMUM")
def _(w, kind):
    return w.op(kind, [x := w.input(3, 8), w.input(3, 8, like=x)])


@case("FLOOR_DIV FLOOR_MOD", NUMBERS)
def _(w, kind):
    return w.op(kind, [w.input(4, 4, low=-9, high=9), w.given(np.array([3, -2, 5, -7], w.dtype))])


@case("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL", ("float32", "int32", "int64"))
def _(w, kind):
    inputs = [w.given(w.random.integers(0, 3, size).astype(w.dtype)) for size in ((4, 6), 6)]
    return w.op(kind, inputs, w.tensor(dtype="bool"))


@case("LOGICAL_AND LOGICAL_OR LOGICAL_NOT")
def _(w, kind):
    return w.op(kind, [w.given(w.random.random(12) < 0.5) for _ in range(1 + ("NOT" not in kind))])


@case("BITWISE_XOR RIGHT_SHIFT", ("int32",))
def _(w, kind):
    return w.op(kind, [w.input(9, low=-99, high=99), w.given(np.int32(w.random.integers(0, 9, 9)))])


@case("SELECT SELECT_V2", (*SIGNED, "int32"))
def _(w, kind):
    condition = w.given(w.random.random(w.pick((4, 3), 4 if kind == "SELECT" else 3)) < 0.5)
    return w.op(kind, [condition, x := w.input(4, 3), w.input(4, 3, like=x)], w.like(x))


@case("CAST", NUMBERS)
def _(w, kind):
    return [
        w.op(kind, [w.input(9, low=-3, high=3)], w.tensor(dtype=to)) for to in ("int64", "bool", "float32")
    ]


@case("QUANTIZE DEQUANTIZE", QUANTIZED[1:])
def _(w, kind):
    real = w.op("DEQUANTIZE", [x := w.input(50)], w.tensor(dtype="float32"))
    return [
        real,
        *(w.op("QUANTIZE", [each], w.tensor(dtype="int8", scales=w.scales(1, "int8"))) for each in (x, real)),
    ]


@case("FAKE_QUANT")
def _(w, kind):
    return w.op(kind, [w.input(50)], None, "FakeQuant", min=-0.7, max=0.9, numBits=w.pick(4, 8))


@case("BUCKETIZE")
def _(w, kind):
    return w.op(kind, [w.input(3, 9)], w.tensor(dtype="int32"), "Bucketize", boundaries=[-0.5, 0.0, 0.25])


@case("RFFT2D COMPLEX_ABS REAL IMAG")
def _(w, kind):
    rows = w.pick(1, 4)
    spectrum = w.op(
        "RFFT2D", [w.input(3, rows, 14), w.constant([rows, w.pick(8, 16)])], w.tensor(dtype="complex64")
    )
    flat = w.op("RESHAPE", [spectrum, w.constant([3, -1])])
    return w.op(kind.replace("RFFT2D", "REAL"), [flat], w.result())


@case("MEAN SUM", QUANTIZED)
@case("REDUCE_MAX REDUCE_MIN", (*QUANTIZED, "int32"))
@case("REDUCE_PROD")
@case("REDUCE_ALL REDUCE_ANY", ("bool",))
def _(w, kind):
    x = (
        w.given(w.random.random((2, 3, 4, 5)) < w.pick(0.1, 0.9))
        if w.dtype == "bool"
        else w.input(2, 3, 4, 5)
    )
    result = w.result(6 if kind == "SUM" else 0.7) if kind in ("MEAN", "SUM") else None
    axes = w.constant(w.pick([1, 2], [-1], [0, 3, -1]))
    return w.op(kind, [x, axes], result, "Reducer", keepDims=w.pick(False, True))


@case("ARG_MAX ARG_MIN", BYTES)
def _(w, kind):
    to = w.pick("int32", "int64")
    inputs, table = [w.input(3, 9, 5), w.constant(w.number(-1, 2))], kind.title().replace("_", "")
    return w.op(kind, inputs, w.tensor(dtype=to), table, outputType=getattr(schema.TensorType, to.upper()))


@case("TOPK_V2", BYTES)
def _(w, kind):
    return w.op(kind, [x := w.input(3, 40), w.constant(w.number(1, 9))], [w.like(x), w.tensor(dtype="int32")])


@case("CUMSUM", NUMBERS)
def _(w, kind):
    flags = {"exclusive": w.pick(False, True), "reverse": w.pick(False, True)}
    return w.op(kind, [w.input(3, 4, 5), w.constant(w.number(-1, 2))], None, "Cumsum", **flags)


@case("SOFTMAX", QUANTIZED)
def _(w, kind):
    return w.op(
        kind, [w.input(2, 3, 9, low=-4, high=4)], fixed(w, 1 / 256, -128), "Softmax", beta=w.pick(1.0, 0.4)
    )


@case("LOG_SOFTMAX", BYTES)
def _(w, kind):
    return w.op(kind, [w.input(3, 9, low=-4, high=4)], fixed(w, 1 / 16, 127))


@case("L2_NORMALIZATION", BYTES)
def _(w, kind):
    return w.op(kind, [w.input(3, 9)], fixed(w, 1 / 128, 0), "L2Norm")


@case("LOCAL_RESPONSE_NORMALIZATION")
def _(w, kind):
    settings = {"radius": w.number(1, 2), "bias": 1.5, "alpha": 0.7, "beta": w.pick(0.5, 0.75)}
    return w.op(kind, [image(w, 7)], None, "LocalResponseNormalization", **settings)


@case("AVERAGE_POOL_2D MAX_POOL_2D", QUANTIZED)
@case("L2_POOL_2D")
def _(w, kind):
    taps = {"filterHeight": w.number(2, 4), "filterWidth": w.number(2, 4)}
    return w.op(kind, [image(w)], None, "Pool2D", **window(w), **taps, **activation(w))


@case("RESIZE_BILINEAR", BYTES)
@case("RESIZE_NEAREST_NEIGHBOR", QUANTIZED)
def _(w, kind):
    x, mode = image(w), w.pick({}, {"alignCorners": True}, {"halfPixelCenters": True})
    sizes = w.pick([2 * size for size in shape(w, x)[1:3]], [w.number(3, 20), w.number(3, 20)])
    return w.op(kind, [x, w.constant(sizes)], None, kind.title().replace("_", ""), **mode)


def _conv(w, kind, dtype=None):
    groups = w.pick(1, 1, 2) if w.dtype in ("float32", "int8") and not dtype else 1
    x = image(w, 4)
    weights = w.weights(6, w.number(1, 3), w.number(1, 3), 4 // groups, axis=w.pick(0, None), dtype=dtype)
    inputs = [x, weights, w.bias(x, weights, 6)]
    return w.op(kind, inputs, w.result(2), "Conv2D", **window(w, dilates=True), **activation(w))


def _depthwise(w, kind, dtype=None):
    times = w.number(1, 3)
    x, weights = image(w, 4), w.weights(1, w.number(2, 3), 3, 4 * times, axis=3, dtype=dtype)
    settings = {"depthMultiplier": times, **window(w, dilates=True), **activation(w)}
    return w.op(kind, [x, weights, w.bias(x, weights, 4 * times)], w.result(2), "DepthwiseConv2D", **settings)


def _dense(w, kind, dtype=None):
    keeps = w.pick(False, True)
    x = w.input(*w.pick((1, 24), (2, 3, 24), (5, 24) if keeps else (2, 2, 3, 4)))
    weights = w.weights(7, 24, axis=w.pick(0, None), dtype=dtype)
    inputs = [x, weights, w.pick(w.bias(x, weights, 7), -1)]
    return w.op(kind, inputs, w.result(3), "FullyConnected", keepNumDims=keeps, **activation(w))


def _transpose_conv(w, kind, dtype=None):
    x, settings = w.input(w.number(1, 2), 4, 5, 3), window(w)
    weights = w.weights(4, *(taps := [w.number(2, 4), w.number(2, 4)]), 3, axis=0, dtype=dtype)
    area = [
        (size - 1) * settings[f"stride{axis}"]
        + (n if settings["padding"] else 1)
        + w.number(0, settings[f"stride{axis}"] - 1)
        for size, n, axis in zip((4, 5), taps, "HW", strict=True)
    ]
    inputs = [w.constant([shape(w, x)[0], *area, 4]), weights, x, *w.pick([], [w.bias(x, weights, 4)])]
    return w.op(kind, inputs, w.result(2), "TransposeConv", **settings, **activation(w))


for name, write in zip(
    ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV"),
    (_conv, _depthwise, _dense, _transpose_conv),
    strict=True,
):
    case(name, QUANTIZED)(write)
    case(f"{name}/dynamic")(functools.partial(write, dtype="int8"))


@case("FULLY_CONNECTED/int4", ("float32", "int8"))
def _(w, kind):
    packed = w.random.integers(0, 256, 6 * 16, np.uint8)
    weights = w.tensor((6, 32), "int4", (w.random.uniform(0.03, 0.06, 6), 0), packed)
    return w.op(kind, [x := w.input(3, 32), weights, w.bias(x, weights, 6)], w.result(3), "FullyConnected")


@case("FULLY_CONNECTED/int4-blocks")
def _(w, kind):
    blocks = schema.BlockwiseQuantizationT(
        w.constant(w.random.uniform(0.03, 0.06, (6, 2)), "float16"), -1, 32
    )
    weights = w.tensor((6, 64), "int4", data=w.random.integers(0, 256, 6 * 32, np.uint8))
    w.graph.tensors[weights].quantization = schema.QuantizationParametersT(
        detailsType=schema.QuantizationDetails.BlockwiseQuantization, details=blocks
    )
    return w.op(kind, [w.input(3, 64), weights, w.floats(6)], w.tensor((3, 6)), "FullyConnected")


@case("FULLY_CONNECTED/float16")
def _(w, kind):
    weights = w.op("DEQUANTIZE", [w.constant(w.random.uniform(-1, 1, (6, 8)), "float16")], w.result())
    return w.op(kind, [w.input(3, 8), weights, -1], None, "FullyConnected")


@case("DENSIFY")
def _(w, kind):
    """Its rows are dense, and hold some blocks of one row and two columns."""
    kept = w.random.random((6, 4)) < 0.5
    lists = [
        schema.Int32VectorT(each.tolist()) for each in (np.r_[0, kept.sum(1).cumsum()], kept.nonzero()[1])
    ]
    listed, kinds = schema.SparseIndexVector.Int32Vector, schema.DimensionType
    levels = [
        schema.DimensionMetadataT(kinds.DENSE, 6),
        schema.DimensionMetadataT(kinds.SPARSE_CSR, 0, listed, lists[0], listed, lists[1]),
        schema.DimensionMetadataT(kinds.DENSE, 2),
    ]
    sparsity = schema.SparsityParametersT([0, 1, 2], [1], levels)
    sparse = w.tensor((6, 8), data=w.values(2 * kept.sum(), None), sparsity=sparsity)
    return w.op("FULLY_CONNECTED", [w.input(3, 8), w.op(kind, [sparse]), -1], None, "FullyConnected")


@case("CONV_3D")
def _(w, kind):
    inputs = [w.input(1, 6, 6, 7, 2), w.floats(2, 3, 2, 2, 4), w.floats(4)]
    return w.op(kind, inputs, None, "Conv3D", **window(w, "DHW", True), **activation(w))


@case("CONV_3D_TRANSPOSE")
def _(w, kind):
    inputs = [w.constant([1, 6, 4, 8, 4]), w.floats(3, 3, 2, 4, 2), w.input(1, 3, 4, 4, 2), w.floats(4)]
    return w.op(kind, inputs, w.result(), "Conv3D", strideD=2, strideH=1, strideW=2, **activation(w))


@case("Convolution2DTransposeBias")
def _(w, kind):
    inputs = [w.input(1, 4, 5, 3), w.floats(2, 2, 2, 3), w.floats(2)]
    return w.op(kind, inputs, w.tensor((1, 8, 10, 2)), struct.pack("<3i", w.number(1, 2), 2, 2))


@case("BATCH_MATMUL", SIGNED)
def _(w, kind):
    turns = {"adjX": w.pick(False, True), "adjY": w.pick(False, True)}
    first, second = (
        w.input(*outer, *(inner[::-1] if turn else inner))
        for outer, inner, turn in zip(
            ((2, 3), w.pick((3,), ())), ((4, 8), (8, 5)), turns.values(), strict=True
        )
    )
    return w.op(kind, [first, second], w.result(3), "BatchMatMul", **turns)


@case("BATCH_MATMUL/dynamic")
def _(w, kind):
    return w.op(kind, [w.input(2, 4, 16), w.weights(16, 5, dtype="int8")], None, "BatchMatMul")


@case("RESHAPE", QUANTIZED)
def _(w, kind):
    sizes = w.pick([4, -1], [2, 2, 6], [24])
    return w.op(kind, [w.input(2, 3, 4), *w.pick([], [w.constant(sizes)])], None, "Reshape", newShape=sizes)


@case("SQUEEZE", QUANTIZED)
def _(w, kind):
    return w.op(kind, [w.input(1, 3, 1, 4)], None, "Squeeze", squeezeDims=w.pick([], [0], [-2, 0]))


for name, operand in {
    "BROADCAST_TO": lambda w: [w.number(1, 3), 2, 3, 6, 4],
    "EXPAND_DIMS": lambda w: w.number(-5, 4),
    "PAD": lambda w: w.random.integers(0, 3, (4, 2)),
    "REVERSE_V2": lambda w: w.pick([1], [-1], [0, 1]),
    "TILE": lambda w: w.random.integers(1, 3, 4),
    "TRANSPOSE": lambda w: w.random.permutation(4),
}.items():
    case(name, BYTES if name == "TILE" else QUANTIZED)(
        lambda w, kind, operand=operand: w.op(kind, [w.input(2, 3, 1, 4), w.constant(operand(w))])
    )


@case("PADV2", BYTES)
def _(w, kind):
    x, widths = w.input(2, 3, 4), w.constant(w.random.integers(0, 3, (3, 2)))
    return w.op(kind, [x, widths, w.constant(w.values(1, w.scales_of(x)), w.dtype, w.scales_of(x))])


@case("MIRROR_PAD", QUANTIZED)
def _(w, kind):
    return w.op(
        kind,
        [w.input(3, 4, 5), w.constant(w.random.integers(0, 3, (3, 2)))],
        None,
        "MirrorPad",
        mode=w.number(0, 1),
    )


@case("CONCATENATION", QUANTIZED)
def _(w, kind):
    inputs = [x := w.input(2, 3, 4), w.input(2, 3, 4, like=None if w.dtype == "uint8" else x)]
    return w.op(kind, inputs, None, "Concatenation", axis=w.number(-3, 2))


@case("PACK", QUANTIZED)
def _(w, kind):
    return w.op(
        kind, [x := w.input(2, 3), w.input(2, 3, like=x)], None, "Pack", valuesCount=2, axis=w.number(-3, 2)
    )


@case("UNPACK", QUANTIZED)
def _(w, kind):
    return w.op(
        kind, [x := w.input(3, 3, 3)], [w.like(x) for _ in range(3)], "Unpack", num=3, axis=w.number(-3, 2)
    )


@case("SPLIT SPLIT_V", QUANTIZED)
def _(w, kind):
    x, axis = w.input(6, 6, 6), w.constant(w.number(-3, 2))
    inputs = [axis, x] if kind == "SPLIT" else [x, w.constant([1, -1, 2]), axis]
    return w.op(kind, inputs, [w.like(x) for _ in range(3)], kind.title().replace("_", ""), numSplits=3)


@case("SLICE", QUANTIZED)
def _(w, kind):
    starts = w.pick(w.constant, w.given)(np.int32(w.random.integers(0, 3, 3)))
    return w.op(kind, [w.input(5, 6, 7), starts, w.constant([2, 3, 1])])


@case("STRIDED_SLICE", QUANTIZED)
def _(w, kind):
    steps = [w.pick(1, 2, -1, -2) for _ in range(3)]
    masks = w.pick(
        {},
        {"shrinkAxisMask": 2},
        {"ellipsisMask": 2},
        {"newAxisMask": 2},
        {"newAxisMask": 4, "shrinkAxisMask": 1},
    )
    steps = [1 if sum(masks.values()) >> n & 1 else step for n, step in enumerate(steps)]
    starts, ends = zip(*((w.pick(1, -5), w.pick(4, -1))[:: np.sign(step)] for step in steps), strict=True)
    masks |= {name: w.number(0, 7) & ~sum(masks.values()) for name in ("beginMask", "endMask")}
    return w.op(
        kind, [w.input(6, 6, 6, 6), *map(w.constant, (starts, ends, steps))], None, "StridedSlice", **masks
    )


@case("DEPTH_TO_SPACE SPACE_TO_DEPTH", BYTES)
def _(w, kind):
    return w.op(kind, [w.input(2, 6, 12, 36)], None, kind.title().replace("_", ""), blockSize=w.number(2, 3))


@case("SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND", BYTES)
def _(w, kind):
    axes = w.number(1, 2)
    x = w.input(6, *[5, 4][:axes], 2)
    return w.op(kind, [x, w.constant([2, 3][:axes]), w.constant([[1, 0], [1, 1]][:axes])])


@case("SHAPE RANK")
def _(w, kind):
    x = w.input(2, w.number(1, 5), 4)
    found = w.op(kind, [x], w.tensor(dtype="int32"), "Shape", outType=schema.TensorType.INT32)
    return w.op("ADD", [found, w.given(np.int32([1]))], None, "Add")


@case("BROADCAST_ARGS")
def _(w, kind):
    return w.op(kind, [w.given(np.int32([3, 1, 5])), w.constant([w.number(1, 4), 1])])


@case("FILL", (*SIGNED, "int32"))
def _(w, kind):
    return w.op(kind, [w.constant([2, 3]), x := w.input()], w.like(x))


@case("RANGE", NUMBERS)
def _(w, kind):
    counted = w.op(kind, [w.constant(each, w.dtype) for each in w.pick((1, 9, 2), (7, -2, -3))])
    return w.op("ADD", [counted, w.input(1)], None, "Add")


@case("GATHER", QUANTIZED)
def _(w, kind):
    batches = w.number(0, 1)
    indices = w.given(w.random.integers(0, 3, w.pick((2,), (2, 4))).astype(w.pick("int32", "int64")))
    return w.op(
        kind,
        [w.input(2 if batches else 3, 3, 4, 5), indices],
        None,
        "Gather",
        axis=w.number(batches, 3),
        batchDims=batches,
    )


@case("GATHER_ND", QUANTIZED)
def _(w, kind):
    return w.op(kind, [w.input(3, 4, 5), w.given(np.int32(w.random.integers(0, 3, (6, w.number(1, 3)))))])


@case("EMBEDDING_LOOKUP")
def _(w, kind):
    table = w.weights(9, 4, axis=w.pick(0, None), dtype=w.pick("float32", "int8", "int8"))
    return w.op(kind, [w.given(np.int32(w.random.integers(0, 9, 6))), table], w.result())


@case("ONE_HOT", NUMBERS)
def _(w, kind):
    inputs = [
        w.given(np.int32(w.random.integers(-1, 6, (2, 3)))),
        w.constant(5),
        *(w.constant(n, w.dtype) for n in (7, -1)),
    ]
    return w.op(kind, inputs, w.result(), "OneHot", axis=w.number(-1, 2))


@case("SCATTER_ND", NUMBERS)
def _(w, kind):
    return w.op(
        kind,
        [w.given(np.int32(w.random.integers(0, 3, (6, 2)))), w.input(6, 4), w.constant([3, 3, 4])],
        w.result(),
    )


@case("SPARSE_TO_DENSE", NUMBERS)
def _(w, kind):
    inputs = [w.given(np.int32([[0, 1], [2, 3]])), w.constant([3, 4]), w.input(*w.pick((), (2,))), w.input()]
    return w.op(kind, inputs, w.result(), "SparseToDense")


@case("SEGMENT_SUM", NUMBERS)
def _(w, kind):
    return w.op(kind, [w.input(5, 3), w.constant([0, 0, 1, 2, 2])])


@case(" ".join(f"UNSORTED_SEGMENT_{name}" for name in ("MAX", "MIN", "PROD", "SUM")), NUMBERS)
def _(w, kind):
    ids = w.given(np.int32(w.random.permutation([-1, 0, 0, 1, 2, 2])))
    return w.op(kind, [w.input(6, 3), ids, w.constant(3)])


@case("DYNAMIC_UPDATE_SLICE", ("float32", "int8", "int32"))
def _(w, kind):
    return w.op(
        kind,
        [x := w.input(4, 5, 3), w.input(2, 3, 3, like=x), w.given(np.int32(w.random.integers(-1, 5, 3)))],
    )


@case("REVERSE_SEQUENCE", NUMBERS)
def _(w, kind):
    time, batch, _ = w.random.permutation(3).tolist()
    return w.op(
        kind,
        [w.input(4, 4, 4), w.given(np.int32([0, 4, 2, 3]))],
        None,
        "ReverseSequence",
        seqDim=time,
        batchDim=batch,
    )


@case("MATRIX_DIAG MATRIX_SET_DIAG", NUMBERS)
def _(w, kind):
    return w.op(kind, [w.input(2, *w.pick((3, 4), (4, 3))), *([w.input(2, 3)] if "SET" in kind else [])])


@case("WHERE")
def _(w, kind):
    return w.op(kind, [w.given(w.random.random((3, 5)) < 0.5)], w.tensor(dtype="int64"))


@case("UNIQUE", NUMBERS)
def _(w, kind):
    return w.op(
        kind,
        [w.given(w.random.integers(0, 6, 12).astype(w.dtype))],
        [w.result(), w.tensor(dtype="int32")],
        "Unique",
    )


def _branch(w, kind):
    number = w.start_graph()
    w.end_graph(w.op(kind, [w.input(2, 3)], w.tensor((2, 3))))
    return number


@case("IF")
def _(w, kind):
    branches = {"thenSubgraphIndex": _branch(w, "TANH"), "elseSubgraphIndex": _branch(w, "ABS")}
    return w.op(kind, [w.given(np.array([w.pick(False, True)])), w.input(2, 3)], w.result(), "If", **branches)


@case("STABLEHLO_COMPOSITE")
def _(w, kind):
    called = {
        "decompositionSubgraphIndex": _branch(w, "TANH"),
        "name": "own.tanh",
        "compositeAttributes": [0, 0, 1],
    }
    return w.op(kind, [w.input(2, 3)], None, "StableHLOComposite", **called)


@case("WHILE")
def _(w, kind):
    def operands():
        return w.given(np.int32(0)), w.input(2, 3), w.input(3)

    condition = w.start_graph()
    w.end_graph(w.op("LESS", [operands()[0], w.constant(w.number(1, 5))], w.tensor(dtype="bool")))
    body, (count, x, factor) = w.start_graph(), operands()
    following = (
        w.op("ADD", [count, w.constant(1)], None, "Add"),
        w.op("MUL", [x, factor], w.tensor((2, 3)), "Mul"),
    )
    w.end_graph([*following, factor])
    inputs = [w.constant(0), w.input(2, 3), w.floats(3)]
    return w.op(
        kind, inputs, list(map(w.like, inputs)), "While", condSubgraphIndex=condition, bodySubgraphIndex=body
    )[1]


def _combining(w, kind):
    number, operands = w.start_graph(), [w.input(), w.input()]
    w.end_graph(w.op(kind, operands, None, "Add" if kind == "ADD" else None) if kind else operands[1])
    return number


@case("STABLEHLO_AND", ("int32",))
def _(w, kind):
    return w.op(kind, [w.input(9, low=-9, high=9), w.given(np.int32(w.random.integers(0, 9, 9)))])


@case("DILATE", NUMBERS)
def _(w, kind):
    return w.op(kind, [w.input(3, 4), w.constant(w.random.integers(1, 4, 2)), w.constant(7, w.dtype)])


@case("STABLEHLO_PAD", NUMBERS)
def _(w, kind):
    edges = {f"edgePadding{side}": w.random.integers(-1, 3, 2).tolist() for side in ("Low", "High")}
    gaps = w.random.integers(0, 3, 2).tolist()
    return w.op(
        kind, [w.input(5, 4), w.constant(7, w.dtype)], None, "StablehloPad", interiorPadding=gaps, **edges
    )


@case("STABLEHLO_REDUCE_WINDOW")
def _(w, kind):
    names = ("windowDimensions", "windowStrides", "baseDilations", "windowDilations")
    settings = {name: w.random.integers(1, 3, 3).tolist() for name in names}
    settings |= {"padding": w.random.integers(0, 3, 6).tolist()}
    settings |= {
        "bodySubgraphIndex": _combining(
            w, w.pick("ADD", "STABLEHLO_MULTIPLY", "MAXIMUM", "STABLEHLO_MINIMUM")
        )
    }
    return w.op(
        kind, [w.input(3, 5, 6), w.constant(0.5, "float32")], None, "StablehloReduceWindow", **settings
    )


@case("STABLEHLO_GATHER", NUMBERS)
def _(w, kind):
    settings = {"offsetDims": w.pick([2, 3], [0, 2]), "collapsedSliceDims": [1], "sliceSizes": [2, 1, 3]}
    settings |= {"startIndexMap": w.pick([1, 0], [1, 2]), "indexVectorDim": 2}
    inputs = [w.input(4, 5, 6), w.given(np.int32(w.random.integers(0, 6, (3, 4, 2))))]
    return w.op(kind, inputs, w.tensor((1, 1, 1, 1)), "StablehloGather", **settings)


@case("STABLEHLO_SCATTER", NUMBERS)
def _(w, kind):
    combination, window_first = w.pick("", "STABLEHLO_ADD", "STABLEHLO_MAXIMUM"), w.pick(False, True)
    settings = {"updateWindowDims": [0, 1] if window_first else [1, 2], "insertedWindowDims": [1]}
    settings |= {"scatterDimsToOperandDims": [1], "indexVectorDim": 1}
    settings |= {"updateComputationSubgraphIndex": _combining(w, combination)}
    indices = w.given(np.int32([[3], [0], [3 if combination else 9]]))
    inputs = [w.input(2, 5, 4), indices, w.input(*((2, 4, 3) if window_first else (3, 2, 4)))]
    return w.op(kind, inputs, None, "StablehloScatter", **settings)


@case("NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5")
def _(w, kind):
    corners = w.random.random((20, 2), np.float32)
    inputs = [w.given(np.hstack([corners, corners + 0.5])), w.input(20), w.constant(w.pick(3, 15))]
    inputs += [w.constant(each, "float32") for each in (0.3, -0.2, 0)[: 2 + ("5" in kind)]]
    return w.op(
        kind, inputs, [w.tensor(dtype=each) for each in ("int32", *["float32"] * ("5" in kind), "int32")]
    )


@case("TFLite_Detection_PostProcess", ("float32", "uint8"))
def _(w, kind):
    scales = w.scales()
    inputs = [
        w.input(1, 30, 4),
        w.input(1, 30, 4, low=0),
        w.constant(w.values((30, 4), scales, 0.2, 0.8), w.dtype, scales),
    ]
    options = {
        "max_detections": w.pick(4, 25),
        "max_classes_per_detection": w.pick(1, 2),
        "num_classes": w.pick(3, 4),
    }
    options |= {"use_regular_nms": w.pick(False, True), "detections_per_class": 5, "nms_iou_threshold": 0.4}
    options |= {"nms_score_threshold": 0.6, "y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    if options["use_regular_nms"] or scales:  # LiteRT lists classes of equal scores in no fixed order.
        options["max_classes_per_detection"] = 1
    return w.op(kind, inputs, [w.tensor(dtype="float32") for _ in range(4)], **options)


def _state(w, width):
    return w.tensor((2, width), isVariable=True)


def _sequence(w, kind):
    """Return an input of two items, and the option that says how it is laid out."""
    if "SEQUENCE" not in kind:
        return w.input(2, 5), {}
    steps, time_first = w.pick(3, 12), w.pick(False, True)
    return w.input(*((steps, 2) if time_first else (2, steps)), 5), {"timeMajor": time_first}


def _both(w, kind, layout):
    if "BIDIRECTIONAL" not in kind:
        return w.result()
    # With items first and merged outputs, LiteRT's LSTM reads the second item's state from beyond its tensor.
    layout["mergeOutputs"] = w.pick(False, layout["timeMajor"] or "RNN" in kind)
    return [w.result() for _ in range(2 - layout["mergeOutputs"])]


def _rnn(w, kind, dtype=None):
    (x, layout), ways = _sequence(w, kind), 1 + ("BIDIRECTIONAL" in kind)
    inputs = [x]
    for _ in range(ways):
        inputs += [w.weights(4, 5, dtype=dtype), w.weights(4, 4, dtype=dtype), w.floats(4), _state(w, 4)]
    table = {"RNN": "RNN", "UNI": "SequenceRNN", "BID": "BidirectionalSequenceRNN"}[kind[:3]]
    outputs = _both(w, kind, layout)
    return w.op(
        kind,
        inputs + [-1] * 3 * (ways - 1),
        outputs,
        table,
        fusedActivationFunction=w.pick(1, TANH),
        **layout,
    )


def _lstm(w, kind, dtype=None):
    (x, layout), ways = _sequence(w, kind), 1 + ("BIDIRECTIONAL" in kind)
    couples, peeps, projects, normalizes = (w.pick(False, False, True) for _ in range(4))
    width, inputs = 3 if projects else 4, [x]

    def gates(make, *sizes, count=4):
        return [-1 if couples and not gate else make(*sizes) for gate in range(count)]

    weights = functools.partial(w.weights, dtype=dtype)
    for _ in range(ways):
        inputs += (
            gates(weights, 4, 5)
            + gates(weights, 4, width)
            + (gates(weights, 4, count=3) if peeps else [-1] * 3)
        )
        inputs += gates(w.floats, 4) + ([weights(3, 4), w.floats(3)] if projects else [-1] * 2)
    inputs += [_state(w, size) for size in (width, 4) * ways]
    inputs += [-1] * 9 if ways > 1 else gates(w.floats, 4) if normalizes and not dtype else [-1] * 4
    table = kind.title().replace("_", "").replace("Lstm", "LSTM")
    outputs, clips = (
        _both(w, kind, layout),
        {"cellClip": w.pick(0.0, 0.3, 10.0), "projClip": w.pick(0.0, 0.4)},
    )
    return w.op(kind, inputs, outputs, table, fusedActivationFunction=TANH, **clips, **layout)


for name, write in (("RNN", _rnn), ("LSTM", _lstm)):
    case(f"{name} UNIDIRECTIONAL_SEQUENCE_{name} BIDIRECTIONAL_SEQUENCE_{name}")(write)
    case(f"UNIDIRECTIONAL_SEQUENCE_{name}/dynamic")(functools.partial(write, dtype="int8"))


@case("UNIDIRECTIONAL_SEQUENCE_LSTM/integer", ("int8",))
def _(w, kind):
    x, hidden = w.input(2, 9, 5), (1 / 128, w.number(-3, 3))
    weights = [w.weights(4, depth) for depth in (5, 4) for _ in range(4)]
    states = [
        w.tensor((2, 4), *each, isVariable=True) for each in (("int8", hidden), ("int16", (2.0**-12, 0)))
    ]
    inputs = [
        x,
        *weights,
        -1,
        -1,
        -1,
        *(w.bias(x, each, 4) for each in weights[:4]),
        -1,
        -1,
        *states,
        *[-1] * 4,
    ]
    result = w.op(
        kind, inputs, w.tensor(scales=hidden), "UnidirectionalSequenceLSTM", fusedActivationFunction=TANH
    )
    w.graph.operators[-1].intermediates = [w.tensor((0,), "int8", hidden) for _ in range(5)]
    return result


@case("SVDF")
def _(w, kind):
    inputs = [w.input(2, 5), w.floats(6, 5), w.floats(6, 4), w.floats(3), _state(w, 24)]
    return w.op(kind, inputs, None, "SVDF", rank=2, **activation(w))
