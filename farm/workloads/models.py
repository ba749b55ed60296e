"""The case of a workload that is a whole model, with a file that any engine can read."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from farm.core.runs.artifact import LayerLoss
from farm.core.runs.model_file import ModelFile
from farm.core.runs.stages import Stages
from farm.core.runs.workload import Compute, Network, Workload
from farm.workloads import further_inputs, networks, onnx_inputs, references, signatures, snapshots, stand_ins
from farm.workloads.case import Case
from farm.workloads.precision import cases, holding_out, losses, samples


@contextlib.contextmanager
def model_case(
    workload: Workload,
    stages: Stages,
    with_reference: bool,
    room: Path | None,
    compute: Compute = Compute.FLOAT32,
) -> Iterator[Case]:
    """Give a model's case, whose file lies under `room` for as long as the context is open."""
    with _as_given(workload, stages, with_reference, room) as (case, given, named):
        inputs = zip(cases.input_names(case), case.args, strict=True)
        generated = [
            name for name, arg in inputs if name not in named and not onnx_inputs.is_mask(name, arg.dtype)
        ]
        case = cases.computed_in(case, compute, given, generated, stages)
        if named and case.reference:
            with stages("reference"):
                case = stand_ins.added_to(case, compute, stages.seconds["reference"])
        if with_reference:
            with stages("reference"):
                case = further_inputs.added_to(case, named, compute, stages.seconds["reference"])
        yield replace(case, signature=signatures.of(case))


def layer_losses(workload: Workload, compute: Compute) -> tuple[LayerLoss, ...]:
    with _as_given(workload, Stages(), False, None) as (case, given, _):
        assert case.model is not None
        given = given or [[*case.inputs.values()]]
        calibrating, held_out = ([given[n] for n in part] for part in holding_out.split(given, compute))
        return losses.by_layer(case.model, compute, calibrating, held_out or calibrating)


@contextlib.contextmanager
def _as_given(
    workload: Workload, stages: Stages, with_reference: bool, room: Path | None
) -> Iterator[tuple[Case, cases.Samples, set[str]]]:
    """Give the case, its samples, and the names of the inputs that the user gave values for."""
    file, definition = workload.samples, workload.definition
    given = samples.read(snapshots.copy_of(workload, file), file) if file else []
    named = set(given[0] if given else ())
    if isinstance(definition, ModelFile) and definition.inputs:
        named.update(onnx_inputs.given_arrays(snapshots.copy_of(workload, definition.inputs)))
    with (
        tempfile.TemporaryDirectory(prefix="farm-model-", dir=room) as scratch,
        _case(workload, stages, with_reference, Path(scratch), given[0] if given else {}) as case,
    ):
        if file is None:
            yield case, (), named
        else:
            inputs = dict(zip(cases.input_names(case), case.inputs.values(), strict=True))
            yield case, samples.completed(given, inputs, file), named


@contextlib.contextmanager
def _case(
    workload: Workload, stages: Stages, with_reference: bool, scratch: Path, sample: samples.Sample
) -> Iterator[Case]:
    """A workload without inputs of its own is verified and timed on the `sample`."""
    definition = workload.definition
    if isinstance(definition, Network):
        yield references.network_case(definition, stages, with_reference, scratch, sample.get(networks.INPUT))
        return
    assert isinstance(definition, ModelFile)
    with snapshots.model_as_it_was(workload, definition, scratch) as model:
        if sample and model.inputs is None:
            model = type(model)(model.file, model.shapes, scratch / "first-sample.npz")
            np.savez(scratch / "first-sample.npz", allow_pickle=False, **sample)
        yield references.file_case(model, stages, with_reference, scratch)
