"""Writes TensorFlow Lite files operator by operator, with seeded tensors, and without TensorFlow."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from flatbuffers import flexbuffers


class Writer:
    """`dtype` is that of the activations. Tensors are known by their numbers in the current graph."""

    def __init__(self, dtype="float32", seed=0):
        self.dtype, self.random = dtype, np.random.default_rng(seed)
        self.model = schema.ModelT(3, [], [], buffers=[schema.BufferT()], signatureDefs=[])
        self.feeds = {}
        self.start_graph()

    def start_graph(self):
        self.graph = schema.SubGraphT([], [], [], [])
        self.model.subgraphs.append(self.graph)
        return len(self.model.subgraphs) - 1

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def number(self, low, high):
        return int(self.random.integers(low, high + 1))

    def scales(self, reach=1.0, dtype=None):
        """Return a scale and a zero point that cover about -reach to reach."""
        dtype = dtype or self.dtype
        if dtype not in ("int8", "uint8", "int16"):
            return None
        zero = 0 if dtype == "int16" else self.number(-20, 20) + 128 * (dtype == "uint8")
        return reach * self.random.uniform(1, 1.2) / (32767 if dtype == "int16" else 127), zero

    def tensor(self, shape=(), dtype=None, scales=None, data=None, axis=0, name="", **fields):
        name = name or f"t{len(self.model.subgraphs)}_{len(self.graph.tensors)}"
        kind = getattr(schema.TensorType, (dtype or self.dtype).upper())
        added = schema.TensorT([int(size) for size in shape], kind, 0, name.encode(), **fields)
        if scales is not None:
            scale = np.atleast_1d(np.float32(scales[0]))
            added.quantization = schema.QuantizationParametersT(
                scale=scale, zeroPoint=[scales[1]] * len(scale), quantizedDimension=axis
            )
        if data is not None:
            added.buffer = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT(np.ascontiguousarray(data).reshape(-1).view(np.uint8)))
        self.graph.tensors.append(added)
        return len(self.graph.tensors) - 1

    def given(self, array, scales=None, **fields):
        array = np.asarray(array)
        number = self.tensor(array.shape, array.dtype.name, scales, **fields)
        self.graph.inputs.append(number)
        if self.graph is self.model.subgraphs[0]:
            self.feeds[self.graph.tensors[number].name.decode()] = array
        return number

    def values(self, shape, scales, low=-1.0, high=1.0):
        real = self.random.uniform(low, high, shape)
        if scales is None:
            return np.asarray(real * (1 if "float" in self.dtype else 20)).astype(self.dtype)
        ends = np.iinfo(self.dtype)
        return np.asarray(np.rint(real / scales[0] + scales[1]).clip(ends.min, ends.max)).astype(self.dtype)

    def input(self, *shape, low=-1.0, high=1.0, like=None, **fields):
        scales = self.scales(max(-low, high)) if like is None else self.scales_of(like)
        return self.given(self.values(shape, scales, low, high), scales, **fields)

    def constant(self, array, dtype="int32", scales=None, **fields):
        array = np.asarray(array, dtype)
        return self.tensor(array.shape, dtype, scales, array, **fields)

    def floats(self, *shape, reach=0.5):
        return self.constant(self.random.uniform(-reach, reach, shape), "float32")

    def weights(self, *shape, axis=None, reach=0.5, dtype=None):
        """They are int8 beside int16 activations, and have a scale for each place along `axis`."""
        dtype = dtype or {"int16": "int8"}.get(self.dtype, self.dtype)
        if dtype == "float32":
            return self.floats(*shape, reach=reach)
        if dtype == "uint8":
            return self.constant(self.random.integers(0, 256, shape), dtype, self.scales(reach, dtype))
        scale = self.random.uniform(0.5, 1, 1 if axis is None else shape[axis]) * reach / 127
        return self.constant(self.random.integers(-127, 128, shape), dtype, (scale, 0), axis=axis or 0)

    def bias(self, x, weights, size):
        if self.scales_of(x) is None:
            return self.floats(size)
        scale = self.scales_of(x)[0] * self.graph.tensors[weights].quantization.scale
        steps = self.random.uniform(-0.5, 0.5, size) / scale
        return self.constant(steps, "int64" if self.dtype == "int16" else "int32", (scale, 0))

    def scales_of(self, number):
        found = self.graph.tensors[number].quantization
        return found and (float(found.scale[0]), found.zeroPoint[0])

    def like(self, number):
        added = self.tensor(scales=self.scales_of(number))
        self.graph.tensors[added].type = self.graph.tensors[number].type
        return added

    def result(self, reach=1.0):
        return self.tensor(scales=self.scales(reach))

    def op(self, kind, inputs, outputs=None, options=None, **fields):
        """Without `outputs`, there is one like the first input. `options` names their table."""
        outputs = self.like(inputs[0]) if outputs is None else outputs
        code = getattr(schema.BuiltinOperator, kind, schema.BuiltinOperator.CUSTOM)
        operator = schema.OperatorT(len(self.model.operatorCodes), inputs, np.atleast_1d(outputs).tolist())
        self.model.operatorCodes.append(
            schema.OperatorCodeT(min(code, 127), None, 1 + (kind == "BROADCAST_TO"), code)
        )
        if code == schema.BuiltinOperator.CUSTOM:
            self.model.operatorCodes[-1].customCode = kind
            operator.customOptions = list(options or flexbuffers.Dumps(fields))
        elif options:
            table = getattr(schema, f"{options}OptionsT")(**fields)
            which = "" if hasattr(schema.BuiltinOptions, f"{options}Options") else "2"
            number = getattr(getattr(schema, f"BuiltinOptions{which}"), f"{options}Options")
            setattr(operator, f"builtinOptions{which}Type", number)
            setattr(operator, f"builtinOptions{which}", table)
        self.graph.operators.append(operator)
        return outputs

    def end_graph(self, outputs):
        self.graph.outputs = np.atleast_1d(outputs).tolist()
        self.graph = self.model.subgraphs[0]

    def sign(self, key, number):
        graph = self.model.subgraphs[number]
        sides = ([schema.TensorMapT(f"n{n}", n) for n in side] for side in (graph.inputs, graph.outputs))
        self.model.signatureDefs.append(schema.SignatureDefT(*sides, key, number))

    def write(self, path, outputs, with_shapes=True):
        """Also write the seeded inputs beside it. As a converter does, it stores each tensor's shape."""
        self.end_graph(outputs)
        if with_shapes:
            plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
            interpreter = Interpreter(model_content=self._content(), experimental_op_resolver_type=plain)
            interpreter.allocate_tensors()
            for number, array in zip(self.graph.inputs, self.feeds.values(), strict=True):
                interpreter.set_tensor(number, array)
            interpreter.invoke()
            shapes = {each["index"]: each["shape"].tolist() for each in interpreter.get_tensor_details()}
            for number in (n for operator in self.graph.operators for n in operator.outputs):
                self.graph.tensors[number].shape = shapes[number]
        path.write_bytes(self._content())
        np.savez(path.with_suffix(".npz"), **self.feeds)
        return path

    def _content(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())
