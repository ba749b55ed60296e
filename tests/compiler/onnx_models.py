"""Small ONNX models, written in ONNX's text form."""

import numpy as np
import onnx
from onnx import numpy_helper, parser


def write(path, graph, opset=17, ir_version=8, domains=(), **weights):
    """A weight given as a shape is random."""
    imports = ", ".join([f'"" : {opset}', *(f'"{domain}" : 1' for domain in domains)])
    model = parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{imports}]> test {graph}")
    generator = np.random.default_rng(1)
    for name, value in weights.items():
        array = generator.uniform(-1, 1, value).astype("float32") if isinstance(value, tuple) else value
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    onnx.save(model, path)
    return path


def blocks(path, widths, prefix="block"):
    """Write a block of two products for each width, with nodes named as in `block0/up/MatMul`."""
    lines, weights = [], {}
    for n, width in enumerate(widths):
        lines += [
            f'["{prefix}{n}/up/MatMul"] a{n} = MatMul(x{n}, up{n})',
            f'["{prefix}{n}/up/Tanh"] b{n} = Tanh(a{n})',
            f'["{prefix}{n}/down/MatMul"] x{n + 1} = MatMul(b{n}, down{n})',
        ]
        for name, shape in (("up", (64, width)), ("down", (width, 64))):
            values = np.random.default_rng(n).uniform(-1, 1, shape) / shape[0] ** 0.5
            weights[f"{name}{n}"] = values.astype("float32")
    graph = f"(float[48, 64] x0) => (float[48, 64] x{len(widths)}) {{ {' '.join(lines)} }}"
    return write(path, graph, **weights)
