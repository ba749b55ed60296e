"""Models with strings, maps or sequences at their edges are verified and timed on onnxruntime."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from farm import OnnxModel
from farm.core.errors import BadFile, Unsupported
from farm.core.runs.stages import Stages
from farm.core.runs.workload import Workload
from farm.engines.build import build
from farm.workloads import onnx_runtime
from farm.workloads.check import check_workload
from farm.workloads.models import model_case
from tests.compiler import onnx_models
from tests.compiler.running import request

CLASSIFIER = """(string[3, 1] colour) => (string[3] label, seq(map(string, float)) scores) {
    hot = ai.onnx.ml.OneHotEncoder<cats_strings = ["red", "green"], zeros = 0>(colour)  x = Flatten(hot)
    label, p = ai.onnx.ml.LinearClassifier<
        classlabels_strings = ["stop", "go", "wait"], coefficients = [1.0, 0.0, 0.0, 1.0, 0.0, 0.0],
        intercepts = [0.0, 0.0, 0.0]>(x)
    scores = ai.onnx.ml.ZipMap<classlabels_strings = ["stop", "go", "wait"]>(p) }"""


def classifier(folder):
    return onnx_models.write(folder / "classifier.onnx", CLASSIFIER, domains=["ai.onnx.ml"])


def case_of(model):
    check_workload(workload := Workload("m", model))
    return model_case(workload, Stages(), True, None)


def test_given_strings_are_fed_and_the_map_is_still_computed(tmp_path):
    np.savez(tmp_path / "x.npz", colour=np.array([["green"], ["red"], ["green"]]))
    with case_of(OnnxModel(classifier(tmp_path), inputs=tmp_path / "x.npz")) as case:
        labels, scores = case.expected
        assert labels[0] == labels[2] != labels[1] and labels.min() >= 0
        assert scores.argmax(1).tolist() == [1, 0, 1]
        options = onnx_runtime.imported().SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
        session = onnx_runtime.imported().InferenceSession(case.model, options)
        session.run(None, {"colour": case.inputs[0]})
    events = json.loads(Path(session.end_profiling()).read_text())
    assert "ZipMap" in {event["args"].get("op_name") for event in events}


def test_generated_strings_are_ones_that_the_model_knows(tmp_path):
    with case_of(OnnxModel(classifier(tmp_path))) as case:
        assert case.reference.source == "onnxruntime" and case.expected[1].max(1).tolist() == [1] * 3


def test_a_sequence_is_verified_by_its_last_tensor(tmp_path):
    graph = "(float[2] x) => (seq(float[2]) y) { n = Neg(x)  y = SequenceConstruct(x, n) }"
    with case_of(OnnxModel(onnx_models.write(tmp_path / "m.onnx", graph))) as case:
        np.testing.assert_array_equal(case.expected[0], -case.inputs[0])


def test_tvm_names_the_engine_that_can_take_it(tmp_path):
    with pytest.raises(Unsupported, match="--engine onnxruntime"):
        build(request(OnnxModel(classifier(tmp_path))))


def test_a_map_cannot_be_fed(tmp_path):
    graph = """(map(string, float) x) => (float[1, 1] y) {
        y = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a"]>(x) }"""
    path = onnx_models.write(tmp_path / "m.onnx", graph, domains=["ai.onnx.ml"])
    onnx.checker.check_model(path)
    with pytest.raises(BadFile, match="only tensors"):
        case_of(OnnxModel(path))
