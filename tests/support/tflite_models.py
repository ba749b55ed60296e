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
    code = schema.BuiltinOperator.CONV_2D
    model = schema.ModelT(
        version=3,
        operatorCodes=[schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code)],
        subgraphs=[schema.SubGraphT(tensors=tensors, inputs=[0], outputs=[3], operators=[operator])],
        buffers=[
            schema.BufferT(data=None if array is None else array.view(np.uint8).ravel())
            for array in (None, *arrays)
        ],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
    return path
