"""Large weights stay in files, and come out of them as they went in."""

import subprocess

import numpy as np
import onnx
import psutil
import pytest

import farm
from farm.core.errors import InputError
from farm.workloads import mapping, onnx_file, onnx_weights
from tests.compiler import onnx_models
from tests.support import lab

GRAPH = "(float[2, 1500] x) => (float[2, 1500] y) { a = MatMul(x, w)  y = Add(a, b) }"


@pytest.fixture
def model(tmp_path):
    return onnx_models.write(tmp_path / "m.onnx", GRAPH, w=(1500, 1500), b=(1500,))


def test_a_weight_inside_the_file_is_not_parsed_and_is_saved_whole(model, tmp_path):
    read = onnx_file.read(model)
    assert read.ByteSize() < 10_000
    (folder := tmp_path / "saved").mkdir()
    saved = onnx_weights.save(onnx_file.complete(read, model), folder)
    own, loaded, mapped = (
        m.graph.initializer for m in (onnx.load(model), onnx.load(saved), onnx_weights.mapped(saved))
    )
    for want, *got in zip(own, loaded, mapped, strict=True):
        for each in got:
            np.testing.assert_array_equal(onnx_weights.array(each), onnx.numpy_helper.to_array(want))


def test_a_file_that_ends_inside_such_a_weight_is_truncated(model):
    model.write_bytes(model.read_bytes()[:5_000_000])
    with pytest.raises(InputError, match="truncated"):
        onnx_file.read(model)


def test_spilled_arrays_keep_their_values_and_take_no_memory():
    values, process = np.arange(2 << 20, dtype="float32").reshape(1024, -1), psutil.Process()
    spilled = [mapping.spilled(values.T)]
    before = process.memory_info().rss
    for _ in range(16):
        spilled.append(mapping.spilled(spilled[-1].T))
    assert process.memory_info().rss - before < 4 * values.nbytes
    assert mapping.spilled(spilled[0]) is spilled[0]
    np.testing.assert_array_equal(spilled[-1], values.T)


def test_a_device_and_an_export_map_a_large_weight(open_fleet, model, tmp_path):
    (result,) = open_fleet(here={"local": True}).run(model, options=lab.QUICK).results
    assert result.verified
    farm.export(model, "llvm", tmp_path / "out")
    (weight,) = (tmp_path / "out/model").glob("p_*.bin")
    assert "verified: yes" in subprocess.run([tmp_path / "out/run"], capture_output=True, text=True).stdout
    weight.write_bytes(weight.read_bytes()[:100])
    assert "cannot map" in subprocess.run([tmp_path / "out/run"], capture_output=True, text=True).stderr
