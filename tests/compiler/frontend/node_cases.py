"""The operator tests that ship with the `onnx` package, built as a user's model is and run in this process.

    python -m tests.compiler.frontend.node_cases [PATTERN]

Inputs that give axes and shapes become constants, as exporters write them. Left out are the tests of text,
sequences and narrow types, of training, and those that only repeat another with its definition expanded.
"""

import re
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case import node

from farm import OnnxModel
from farm.compiler.frontend.onnx_graph.operators import SIZE_OPERANDS
from farm.core.errors import JobError, WrongResult
from farm.engines.build import build
from farm.measure.verify import verify
from farm.workloads.tensors import DTYPES, has_nan
from tests.compiler.running import expected, request, run

TYPES = {onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)) for dtype in DTYPES}


def cases():
    with warnings.catch_warnings(action="ignore"):
        return list(filter(is_ordinary, node.collect_testcases(None)))


def is_ordinary(case):
    graph = case.model.graph
    plain = all(value.type.tensor_type.elem_type in TYPES for value in (*graph.input, *graph.output))
    return plain and not re.search("_expanded|training", f"{case.name} {graph.node[0].domain}")


def write(case, folder):
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    inputs = dict(
        zip((value.name for value in model.graph.input), map(array, case.data_sets[0][0]), strict=True)
    )
    for each in model.graph.node:
        sizes = [
            name for place, name in enumerate(each.input) if place in SIZE_OPERANDS.get(each.op_type, ())
        ]
        for name in inputs.keys() & sizes:
            model.graph.initializer.append(onnx.numpy_helper.from_array(inputs.pop(name), name))
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "inputs.npz", **inputs)
    return OnnxModel(folder / "model.onnx", inputs=folder / "inputs.npz")


def array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def outcome(case):
    """Its status, and why. The farm takes no reference with NaN, which leaves such a test without one."""
    if has_nan(map(array, case.data_sets[0][1])):
        return "gives NaN", ""
    with tempfile.TemporaryDirectory() as folder:
        try:
            artifact = build(request(write(case, Path(folder))))
            outputs = run(artifact)
            if artifact.reference is None:
                return "unverified", artifact.warnings[0]
            if [each.dtype for each in outputs] != [array(each).dtype for each in case.data_sets[0][1]]:
                raise WrongResult(f"its types are {[each.dtype.name for each in outputs]}")
            verify(outputs, expected(artifact), artifact.reference)
        except JobError as error:
            return str(error.status), str(error)
    return "ok", ""


def main():
    counts = Counter()
    for case in cases():
        if re.search(sys.argv[1] if sys.argv[1:] else "", case.name):
            status, why = outcome(case)
            counts[status] += 1
            if status != "ok":
                print(case.name, status, why, flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main()
