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
