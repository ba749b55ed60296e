"""No accuracy comes from generated inputs, or from the samples that calibrated the model."""

import numpy as np
import pytest

from farm import OnnxModel
from farm.core.errors import InputError
from farm.core.runs.artifact import BuildRequest
from farm.core.runs.data import HELD_OUT
from farm.core.runs.stages import Stages
from farm.core.runs.variant import Variant
from farm.core.runs.workload import Compute, Cosine, Workload
from farm.engines.build import as_it_is_now
from farm.engines.estimate import estimated
from farm.workloads import models
from farm.workloads.precision import holding_out, quantizing
from tests.compiler import onnx_models

GRAPH = """(float[2, 32] x, float[2, 8] z, int64[2] mask) => (float[2, 8] y, int64[2] same) {
    p = MatMul(x, w) y = Add(p, z) same = Identity(mask) }"""


def workload_of(folder, inputs=None, **samples):
    model = onnx_models.write(folder / "m.onnx", GRAPH, w=(32, 8))
    np.savez(folder / "samples.npz", **samples)
    np.savez(folder / "inputs.npz", **inputs or {})
    workload = Workload(
        "m",
        OnnxModel(model, inputs=inputs and folder / "inputs.npz"),
        samples=folder / "samples.npz" if samples else None,
    )
    return as_it_is_now(workload)


def case_of(folder, compute, inputs=None, **samples):
    with models.model_case(workload_of(folder, inputs, **samples), Stages(), True, None, compute) as case:
        return case


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def test_the_quantiser_never_sees_a_held_out_sample_or_its_repeat(tmp_path, monkeypatch):
    seen, quantized = [], quantizing.quantized
    monkeypatch.setattr(
        quantizing, "quantized", lambda path, given, how: seen.extend(given) or quantized(path, given, how)
    )
    repeats = [0, 1, 2, 3, 4] * 3
    samples = {"x": normal(5, 2, 32)[repeats], "z": normal(5, 2, 8)[repeats]}
    case_of(tmp_path, Compute.INT8, **samples)
    data = workload_of(tmp_path, **samples).data
    held_out = {sample[0].tobytes() for sample in data.inputs(data.numbers(HELD_OUT))}
    assert (len(seen), len(held_out)) == (3, 2) and not held_out & {sample[0].tobytes() for sample in seen}


@pytest.mark.parametrize("compute", [Compute.INT8, Compute.FLOAT16])
def test_an_input_that_is_left_to_be_generated_is_asked_for(tmp_path, compute):
    reference = case_of(tmp_path, compute, x=normal(4, 2, 32)).reference
    assert 'values for "z",' in reference.lacking


def test_the_timed_input_scores_16_bits_but_not_the_int8_that_it_calibrated(tmp_path):
    inputs = {"x": normal(2, 32), "z": normal(2, 8)}
    assert not case_of(tmp_path, Compute.BFLOAT16, inputs).reference.lacking
    assert case_of(tmp_path, Compute.INT8, inputs).reference.lacking


@pytest.mark.parametrize(
    ("compute", "size", "low", "high"),
    [(Compute.FLOAT16, 1, 60, 80), (Compute.BFLOAT16, 1, 42, 60), (Compute.FLOAT16, 1e5, -100, -98)],
)
def test_the_estimate_of_16_bits_rounds_and_overflows_as_they_do(tmp_path, compute, size, low, high):
    workload = workload_of(tmp_path, x=size * normal(3, 2, 32), z=normal(3, 2, 8))
    assert low < estimated(BuildRequest(workload, Variant(compute=compute), None))[0].sqnr_db < high


def test_a_required_accuracy_without_samples_is_refused_before_compiling(tmp_path):
    workload = Workload("m", OnnxModel(tmp_path / "m.onnx"), tolerance=Cosine(0.9))
    holding_out.check(workload, [Compute.FLOAT32])
    with pytest.raises(InputError, match=r"in float16: .*give `samples`"):
        holding_out.check(workload, [Compute.FLOAT32, Compute.FLOAT16])
