"""Estimates a lower precision's accuracy without a device, by rounding as it does on this machine."""

from __future__ import annotations

from farm.core.runs.artifact import BuildRequest
from farm.core.runs.data import Part
from farm.core.runs.result import Accuracy
from farm.core.runs.stages import Stages
from farm.core.runs.workload import Compute
from farm.engines.build import engine_named
from farm.measure.accuracy import Tally
from farm.workloads import models
from farm.workloads.precision import cases, noise


def estimated(request: BuildRequest) -> tuple[Accuracy, Accuracy]:
    """Return the accuracy on the samples that count, and on those that calibrated the model."""
    compute, data = request.variant.compute, request.workload.data
    recipe = engine_named(request.variant.engine).recipe(request)
    with models.model_case(request.workload, Stages(), data is None, None, compute, recipe=recipe) as case:
        assert case.model is not None
        run = cases.runner(case) if compute == Compute.INT8 else noise.rounded_onnx(case.model, compute)
        counting, calibrating = Tally(True), Tally(True)
        if data is None:
            counting.add(run([*case.inputs.values()]), case.expected or ())
        else:
            for part in Part:
                tally = calibrating if (part, compute) == (Part.CALIBRATION, Compute.INT8) else counting
                numbers = data.numbers([part])
                for inputs, expected in zip(data.inputs(numbers), data.float_outputs(numbers), strict=True):
                    tally.add(run(inputs), expected)
    return counting.accuracy(), calibrating.accuracy()
