import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from farm.compiler.frontend import unscheduled
from farm.core.errors import BuildFailed
from farm.core.runs.artifact import Reuse
from farm.core.runs.workload import PythonKernel, UserFunction
from farm.engines.build import build
from tests.compiler.running import request, run, verified

FILE = Path(__file__).with_name("user_kernels.py")


def kernel(name, reference=None):
    return PythonKernel(UserFunction(FILE, name), reference and UserFunction(FILE, reference))


def test_outputs_are_found_from_what_is_written():
    artifact = verified(kernel("output_first", "product"))
    assert (artifact.kind, artifact.outputs, artifact.updated) == ("function", (0,), ())
    assert artifact.reference.source == "numpy"
    assert artifact.kernels[0].rule.startswith("tiled sum")
    assert artifact.flops == 2 * 40 * 24 * 32


def test_an_argument_that_is_read_first_is_updated():
    artifact = verified(kernel("in_place"))
    assert (artifact.outputs, artifact.updated) == ((), (0,))
    assert artifact.reference.source == "unscheduled build"


@pytest.mark.parametrize("schedule", ["naive", "default"])
def test_a_scheduled_kernel_is_left_as_it_is(schedule):
    assert [(found.rule, found.concern) for found in verified(kernel("scheduled"), schedule).kernels] == [
        ("as written", None)
    ]


def test_a_gpu_kernel_is_checked_against_its_serial_build():
    assert build(request(kernel("bound_to_threads"), target="opencl")).reference.source == "unscheduled build"


def test_a_relax_module_is_a_model():
    artifact = verified(kernel("graph"))
    assert (artifact.kind, artifact.entry, len(artifact.args)) == ("model", "main", 2)


def test_a_reference_that_timed_out_is_tried_again(monkeypatch):
    first = replace(request(kernel("add")), reuse=Reuse.NEVER)
    with monkeypatch.context() as loaded:
        loaded.setattr(unscheduled.tvm, "compile", lambda *_, **__: signal.raise_signal(signal.SIGALRM))
        assert "timed out" in build(first).reference_failure
    again = build(request(kernel("add")))
    assert again.reference and not (again.cached or again.reference_failure)


def test_a_kernel_that_crashes_is_left_for_the_device_to_report():
    assert build(request(kernel("crashes"))).reference is None


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        (kernel("raises"), r"user_kernels.py:\d+: ValueError: no kernel today"),
        (kernel("returns_nothing"), "returns NoneType; it must return a PrimFunc or an IRModule"),
        (kernel("symbolic"), "fixed shape"),
        (
            kernel("output_first", "wrong_shape"),
            r"returns the shapes \[\[40, 24\]\], but the outputs are \[\[40, 32\]\]",
        ),
    ],
)
def test_mistakes_are_named(definition, message):
    with pytest.raises(BuildFailed, match=message):
        build(request(definition))


@pytest.mark.parametrize(("name", "wanted"), [("relu", np.nan), ("scheduled_relu", 0)])
def test_only_a_kernel_that_its_author_scheduled_keeps_tvms_maximum(name, wanted):
    (got,) = run(build(request(kernel(name))), [np.full(16, np.nan, "float32"), np.ones(16, "float32")])
    np.testing.assert_array_equal(got, wanted)
