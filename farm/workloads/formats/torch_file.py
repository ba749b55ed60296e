"""Programs from `torch.export`. PyTorch gives their reference, and its exporter their graph in ONNX."""

from __future__ import annotations

import contextlib
import importlib
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx

from farm.core.errors import BuildFailed, InputError, Unsupported
from farm.core.stages import sentence
from farm.core.workload import EXPORT_TORCH
from farm.workloads.formats import extras
from farm.workloads.tensors import Array

_CONTAINER = re.compile(rb'type\\*": \\*"([\w.]+)\.\w+\\*"')
"""A class that holds the inputs or outputs, in the JSON inside the program's JSON."""


def check(file: Path) -> None:
    """Without importing torch, which takes seconds."""
    _graphs(file)
    extras.require("torch", file)


def read(file: Path) -> Any:
    check(file)
    import torch

    # Such a class, as transformers' outputs are, is known to torch only once its module has been imported.
    for module in {name.decode() for graph in _graphs(file) for name in _CONTAINER.findall(graph)}:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
        if importlib.util.find_spec(package := module.partition(".")[0]) is None:
            raise InputError(
                f"{file} takes or returns a class of {module}; install {package} beside the farm, or export "
                "a model that takes and returns only tensors"
            )
    try:
        with file.open("rb") as opened:
            return torch.export.load(opened)
    except Exception as error:  # Its errors share no narrower base.
        raise InputError(f"torch {torch.__version__} cannot read {file}: {sentence(error)}") from None


def to_onnx(program: Any) -> onnx.ModelProto:
    import torch

    try:
        converted = torch.onnx.export(program, verbose=False)
    except torch.onnx.OnnxExporterError as error:
        raise Unsupported(
            f"PyTorch cannot convert it to ONNX: {sentence(error.__cause__ or error)}"
        ) from None
    model: onnx.ModelProto = converted.model_proto
    return model


def example_shapes(program: Any) -> list[tuple[int, ...]]:
    return [tuple(leaf.shape) for leaf in _leaves(program)[0] if hasattr(leaf, "shape")]


def outputs(program: Any, arrays: Sequence[Array]) -> list[Array]:
    """Arguments that are no tensors keep the values that it was exported with."""
    import torch
    from torch.utils import _pytree

    leaves, structure = _leaves(program)
    tensors = map(torch.tensor, arrays)
    args, kwargs = structure.unflatten([next(tensors) if hasattr(leaf, "shape") else leaf for leaf in leaves])
    try:
        with torch.no_grad():
            returned = program.module()(*args, **kwargs)
    except Exception as error:
        raise BuildFailed(
            f"PyTorch cannot run it on these inputs; check `shapes`, or give real `inputs`: {sentence(error)}"
        ) from None
    return [
        torch.as_tensor(leaf).numpy(force=True) for leaf in _pytree.tree_leaves(returned) if leaf is not None
    ]


def _leaves(program: Any) -> tuple[list[Any], Any]:
    from torch.utils import _pytree

    if program.example_inputs is None:
        raise InputError("it was saved without its example inputs; export it again")
    leaves, structure = _pytree.tree_flatten(program.example_inputs)
    return leaves, structure


def _graphs(file: Path) -> list[bytes]:
    try:
        with zipfile.ZipFile(file) as archive:
            names = [name for name in archive.namelist() if re.search(r"(models/[^/]+|program)\.json$", name)]
            graphs = [archive.read(name) for name in names]
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    except zipfile.BadZipFile:
        raise InputError(f"{file} is truncated, or not what `torch.export.save` writes") from None
    if not graphs:
        raise InputError(f"{file} holds no exported program; {EXPORT_TORCH}")
    return graphs
