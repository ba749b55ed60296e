"""Another engine's export fails a call whose output is smaller than the tensor that was made for it."""

import json
import subprocess

import numpy as np
import pytest

import farm
from tests.compiler import onnx_models
from tests.support import tflite_models

RARE = np.float32(7777)
"""No trial input holds it, so the export is not refused."""


@pytest.mark.parametrize("engine", ["openvino", "litert"])
def test_an_output_of_another_size_fails_the_call(tmp_path, engine):
    graph = "(float[6] x) => (int64[1, ?] y) { e = Equal(x, rare) n = Not(e) y = NonZero(n) }"
    model = (
        tflite_models.places_without(tmp_path / "m.tflite", RARE)
        if engine == "litert"
        else onnx_models.write(tmp_path / "m.onnx", graph, rare=RARE)
    )
    out = farm.export(model, "llvm", tmp_path / "out", engine=engine).folder
    assert subprocess.run([out / "run", "--seconds", "0"], capture_output=True).returncode == 0
    (shard,) = json.loads((out / "model/tensor-cache.json").read_text())["records"]
    np.float32([1, 2, 3, 4, 5, RARE]).tofile(out / "model" / shard["dataPath"])
    done = subprocess.run([out / "run"], capture_output=True, text=True)
    assert done.returncode == 1 and "on these inputs, output 0 has another shape" in done.stderr
