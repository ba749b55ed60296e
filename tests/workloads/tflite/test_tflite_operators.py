"""Each operator's translation against LiteRT: on onnxruntime, and as TVM compiles it."""

from dataclasses import replace

import numpy as np
import pytest
import tvm

from farm import TfliteModel
from farm.core.runs.artifact import LIBRARY
from farm.core.runs.stages import Stages
from farm.core.runs.variant import Variant
from farm.engines.build import build
from farm.measure.verify import verify
from farm.toolchain import wheels
from farm.workloads import onnx_runtime, onnx_weights
from farm.workloads.formats.tflite import operators
from farm.workloads.precision import noise, translated_layers
from farm.workloads.precision.cutting import Cutter
from tests.compiler.running import expected, request, run
from tests.support.tflite_writer import Writer
from tests.workloads.tflite.operator_cases import CASES, QUANTIZED

EVERY = [(name, dtype) for name, (_, dtypes) in CASES.items() for dtype in dtypes]
RANDOM = {"RANDOM_UNIFORM": (0.5, 12**-0.5), "RANDOM_STANDARD_NORMAL": (0, 1), "MULTINOMIAL": (0.75, 0.433)}
"""Each has its mean and its standard deviation."""


def written(folder, name, dtype, seed):
    writer = Writer(dtype, [seed, *name.encode()])
    path = writer.write(folder / "m.tflite", CASES[name][0](writer), name != "Convolution2DTransposeBias")
    return TfliteModel(path, inputs=path.with_suffix(".npz")), writer


def both_outputs(model, feeds):
    read = model.read(Stages())
    assert not read.untranslated
    return onnx_runtime.outputs(read.model, feeds), read.outputs([*feeds.values()]), read.model


def check_translation(folder, name, dtype, seed):
    """An integer may be one step off. Where the translation says that LiteRT approximates, it may be more."""
    model, writer = written(folder, name, dtype, seed)
    ours, theirs, graph = both_outputs(model, writer.feeds)
    onnx_runtime.imported().InferenceSession(graph.SerializeToString())  # As an engine, it optimises more.
    share = max(map(noise.reference_error, graph.graph.node))
    rounds = any(map(noise.rounds_to_integers, graph.graph.node)) and name != "AVERAGE_POOL_2D"
    for got, want in zip(ours, theirs, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype), f"seed {seed}"
        largest = np.abs(want.astype(float)).max(initial=0)
        if want.dtype.kind == "f":
            allowed = (2e-5 + share * (4 if "dynamic" in name or "int4" in name else 1)) * largest
        else:
            allowed = rounds + share * largest
        np.testing.assert_allclose(got.astype(float), want.astype(float), 0, allowed, err_msg=f"seed {seed}")


def test_each_operator_has_a_case():
    assert {name.partition("/")[0] for name in CASES} | set(RANDOM) == set(operators.RULES)


@pytest.mark.parametrize("name", CASES)
def test_the_translation_gives_what_litert_gives(tmp_path, name):
    for seed, dtype in enumerate((*CASES[name][1], CASES[name][1][0])):
        check_translation(tmp_path, name, dtype, seed)


@pytest.mark.parametrize("name", RANDOM)
def test_random_numbers_are_spread_as_litert_s(tmp_path, name):
    writer = Writer()
    if name == "MULTINOMIAL":
        inputs, result = (
            [writer.given(np.log(np.float32([[1, 3]]))), writer.constant(4000)],
            writer.tensor(dtype="int32"),
        )
    else:
        inputs, result = [writer.constant([40, 100])], writer.result()
    path = writer.write(tmp_path / "m.tflite", writer.op(name, inputs, result, "Random"))
    (ours,), (theirs,), _ = both_outputs(TfliteModel(path), writer.feeds)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    for drawn in (ours, theirs):
        np.testing.assert_allclose([drawn.mean(), drawn.std()], RANDOM[name], atol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), EVERY)
def test_many_options_of_each_operator(tmp_path, name, dtype):
    for seed in range(10, 22):
        check_translation(tmp_path, name, dtype, seed)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), EVERY)
def test_each_operator_on_tvm(tmp_path, name, dtype):
    artifact = build(request(written(tmp_path, name, dtype, 1)[0]))
    verify(run(artifact), expected(artifact), artifact.reference)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_each_operator_on_the_litert_engine(tmp_path, monkeypatch, name):
    monkeypatch.setenv("TVM_NUM_THREADS", "1")
    model, writer = written(tmp_path, name, CASES[name][1][0], 1)
    artifact = build(replace(request(model), variant=Variant(engine="litert")))
    shim = tvm.runtime.load_module(str(artifact.folder / LIBRARY))
    assert not shim["open"](str(artifact.folder), str(wheels.package_folder("ai_edge_litert")))
    inputs = list(map(tvm.runtime.tensor, writer.feeds.values()))
    for _ in range(2):
        shim["main"](*inputs)
        outputs = [np.from_dlpack(shim["output"](n)) for n in range(shim["output_count"]())]
        verify(outputs, expected(artifact), artifact.reference)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), [each for each in EVERY if each[1] in QUANTIZED[1:]])
def test_no_quantised_operator_is_called_wrong_against_litert_s_own_kernels(tmp_path, name, dtype):
    for seed in range(4):
        model, writer = written(tmp_path, name, dtype, seed)
        cutter = Cutter(onnx_weights.save(model.read(Stages()).model, tmp_path), [*writer.feeds.values()])
        translated_layers.verify(cutter, model.file, "LiteRT")
