"""The case of a workload that is a whole model, with a file that any engine can read."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from farm.core.stages import Stages
from farm.core.workload import ModelFile, Network, OnnxModel, TfliteModel, TorchProgram, Workload
from farm.workloads import references, snapshots
from farm.workloads.case import Case


@contextlib.contextmanager
def model_case(workload: Workload, stages: Stages, with_reference: bool, room: Path | None) -> Iterator[Case]:
    """Its file lies under `room` for as long as the context is open."""
    definition = workload.definition
    with tempfile.TemporaryDirectory(prefix="farm-model-", dir=room) as name:
        scratch = Path(name)
        if isinstance(definition, Network):
            yield references.network_case(definition, stages, with_reference, scratch)
            return
        assert isinstance(definition, ModelFile)
        with snapshots.model_as_it_was(workload, definition, scratch) as model:
            match model:
                case TfliteModel():
                    yield replace(references.tflite_case(model, stages, with_reference), model=model.tflite)
                case OnnxModel():
                    yield references.onnx_case(model, stages, with_reference, scratch)
                case TorchProgram():
                    yield references.torch_case(model, stages, with_reference, scratch)
