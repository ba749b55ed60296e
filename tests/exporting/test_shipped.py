"""An export holds none of the user's data, and no code that is right for only some inputs."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

import farm
from farm import OnnxModel
from farm.api.export import _refuse_assumptions
from farm.core.runs.artifact import ONLY_ALIKE, Artifact
from farm.core.runs.bundle import Bundle
from farm.core.runs.workload import Cosine, Network, Workload
from tests.compiler import onnx_models

DENSE = "(float[2, 32] x) => (float[2, 8] y, float[2, 32] same) { y = MatMul(x, w) same = Identity(x) }"
SAMPLES = np.random.default_rng(7).normal(size=(6, 2, 32)).astype("float32")


def dense(folder, tolerance=None):
    np.savez(folder / "samples.npz", x=SAMPLES)
    model = OnnxModel(onnx_models.write(folder / "m.onnx", DENSE, w=(32, 8)))
    return Workload("m", model, tolerance=tolerance, samples=folder / "samples.npz")


def holders(folder, arrays):
    contents = {file.name: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    return {name for name, data in contents.items() if any(each.tobytes()[:16] in data for each in arrays)}


def said(folder):
    return subprocess.check_output([folder / "run", "--seconds", "0"], env={}, text=True)


@pytest.mark.parametrize(("engine", "compute"), [("tvm", "float32"), ("onnxruntime", "int8")])
def test_samples_are_shipped_only_on_request(tmp_path, engine, compute):
    arguments, keys = (
        (dense(tmp_path), "llvm", out := tmp_path / "out"),
        {"engine": engine, "compute": compute},
    )
    farm.export(*arguments, **keys)
    assert not holders(out, SAMPLES) and "verified: yes" in said(out)
    farm.export(*arguments, **keys, with_inputs=True)
    assert holders(out, SAMPLES[:1]) == {"tensors-0.bin", "1.bin"} and "verified: yes" in said(out)


def test_a_model_without_a_reference_ships_no_input_and_is_not_called_verified(tmp_path):
    file = onnx_models.write(
        tmp_path / "m.onnx", "(float[2, 32] x) => (float[2, 32] y) { y = Relu(x) }", opset=99
    )
    np.savez(tmp_path / "in.npz", x=SAMPLES[0])
    out = farm.export(
        Workload("m", OnnxModel(file, inputs=tmp_path / "in.npz")), "llvm", tmp_path / "out"
    ).folder
    assert not holders(out, SAMPLES) and "verified: no" in said(out)


def test_a_model_that_takes_no_seeded_input_is_refused_until_its_own_may_be_shipped(tmp_path):
    graph = "(float[8] x) => (float[8] y) { d = Sub(x, five) y = Log(d) }"
    file = onnx_models.write(tmp_path / "m.onnx", graph, five=np.float32(5))
    np.savez(tmp_path / "in.npz", x=np.arange(6.0, 14))
    arguments = (Workload("m", OnnxModel(file, inputs=tmp_path / "in.npz")), "llvm", tmp_path / "out")
    with pytest.raises(farm.FarmError, match=r"it gives NaN.*--with-inputs"):
        farm.export(*arguments)
    assert "verified: yes" in said(farm.export(*arguments, with_inputs=True).folder)


@pytest.mark.slow
def test_a_built_in_network_in_float16_takes_samples_and_ships_none(tmp_path):
    images = np.random.default_rng(7).normal(size=(2, 1, 3, 32, 32)).astype("float16")
    np.savez(tmp_path / "samples.npz", image=images)
    workload = Workload("n", Network("resnet18", 1, 32, "float16"), samples=tmp_path / "samples.npz")
    out = farm.export(workload, "llvm", tmp_path / "out").folder
    assert not holders(out, images) and "verified: yes" in said(out)


def test_a_bare_target_is_held_to_the_estimate_of_its_accuracy(tmp_path):
    with pytest.raises(farm.FarmError, match="not exported: on its worst sample"):
        farm.export(dense(tmp_path, Cosine(0.9999999)), "llvm", tmp_path / "out", compute="int8")
    assert not (tmp_path / "out").exists()
    out = farm.export(dense(tmp_path, Cosine(0.9)), "llvm", tmp_path / "out", compute="int8").folder
    assert "worst of 3 held-out samples, as estimated" in said(out)


def test_a_kept_artifact_that_is_right_only_for_its_sample_is_refused():
    warning = f'the values of "x" decide a size at node "pick" (NonZero): {ONLY_ALIKE}'
    with pytest.raises(farm.FarmError, match=r'not exported.*node "pick".*run it again'):
        _refuse_assumptions("m", Artifact("", Path(), Bundle(()), "model", "main", (), warnings=(warning,)))
