"""Seeded models of one convolution or product, in shapes that the usual networks do not have.

Products of ordinary sizes come first, since powers of two and primes alone hide faults of placement.
"""

import itertools
import math
import random

import numpy as np
import onnx

from farm import OnnxModel

CHANNELS = (3, 7, 13, 17, 24, 31, 34, 37, 48, 61, 64, 67, 96, 127, 131)
LENGTHS = {1: (97, 500, 1021, 4000), 2: (7, 13, 19, 28, 37, 56, 75), 3: (5, 8, 11, 16, 23)}
SIZES = (1, 2, 7, 17, 61, 100, 127, 251, 384, 509, 1000, 1021)
ORDINARY = (
    *((512, 512, k) for k in (384, 768, 1000)),
    *((128, n, k) for n, k in ((384, 384), (1536, 384), (384, 1536), (768, 768), (3072, 768))),
    (1000, 1000, 1000),
)
"""Each is a product's m, n and k."""
MULTIPLY_ADDS = range(2_000_000, 1_000_000_001)
"""Below this, calling a runtime takes much of the time."""


def cases(count, seed, folder, work=MULTIPLY_ADDS):
    for number, (operator, attributes, shapes, constant, _) in enumerate(drawn(count, seed, work)):
        path = folder / f"{number}.onnx"
        onnx.save(model(operator, attributes, shapes, constant), path)
        words = [
            operator,
            *("x".join(map(str, shape)) for shape in shapes),
            *([] if constant else ["inputs"]),
        ]
        settings = {key: np.ravel(value)[0] for key, value in attributes.items() if key != "pads"}
        yield " ".join([*words, *(f"{key}={n}" for key, n in settings.items() if n != 1)]), OnnxModel(path)


def drawn(count, seed, work):
    for (m, n, k), constant in itertools.product(ORDINARY, (True, False)):
        if m * n * k in work:
            yield "MatMul", {}, [(m, k), (k, n)], constant, m * n * k
    generator = random.Random(seed)
    for number in range(count):
        while (case := (product if number % 4 == 3 else convolution)(generator))[-1] not in work:
            pass
        yield case


def convolution(generator):
    choose = generator.choice
    rank, batch, transposed = choose((1, 2, 2, 2, 3)), choose((1, 1, 8)), generator.random() < 0.25
    taps, stride, dilation = choose((1, 2, 3, 3, 5, 7)), choose((1, 1, 2, 3)), choose((1, 1, 1, 2, 6))
    groups, inputs, outputs = choose((1, 1, 2, 3, 4)), choose(CHANNELS), choose(CHANNELS)
    if generator.random() < 0.3:  # Many narrow groups, down to depthwise ones.
        groups, inputs, outputs = choose(CHANNELS), choose((1, 1, 2, 4, 8)), choose((1, 1, 2, 4, 8))
    length = choose(LENGTHS[rank])
    attributes = {
        "group": groups,
        "strides": [stride] * rank,
        "dilations": [dilation if taps > 1 else 1] * rank,
        "pads": [(taps - 1) // 2 * dilation] * 2 * rank,
    }
    filters = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    shapes = [(batch, groups * inputs, *[length] * rank), (*filters, *[taps] * rank)]
    places = (length if transposed else (length - (1 - taps % 2) * dilation) // stride) ** rank
    work = batch * places * math.prod(shapes[1]) if length > dilation else 0
    return "ConvTranspose" if transposed else "Conv", attributes, shapes, True, work


def product(generator):
    m, n, k = generator.choices(SIZES, k=3)
    batch, constant = generator.choice(((), (), (8,), (3, 5))), generator.random() < 0.5
    shapes = [(*batch, m, k), (k, n) if constant else (*batch, k, n)]
    return "MatMul", {}, shapes, constant, math.prod(batch) * m * n * k


def model(operator, attributes, shapes, constant):
    declared = [
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
        for name, shape in zip("xwy", (*shapes, None), strict=True)
    ]
    weights = np.random.default_rng(0).uniform(-1, 1, shapes[1]).astype(np.float32)
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(operator, ["x", "w"], ["y"], **attributes)],
        operator,
        declared[: 1 if constant else 2],
        declared[2:],
        [onnx.numpy_helper.from_array(weights, "w")] if constant else [],
    )
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)], ir_version=10)
