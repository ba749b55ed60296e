"""Programs from `torch.export`. PyTorch gives their reference, and its exporter their graph in ONNX."""

from __future__ import annotations

import contextlib
import functools
import importlib
import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from farm.core.errors import BuildFailed, InputError, Unsupported
from farm.core.runs.model_file import ModelFile, Reading, Shapes
from farm.core.runs.stages import Stages, sentence
from farm.core.runs.workload import EXPORT_TORCH

_CONTAINER = re.compile(rb'type\\*": \\*"([\w.]+)\.\w+\\*"')
"""A class that holds the inputs or outputs, in the JSON inside the program's JSON."""
_IN_FLOAT32 = "its bfloat16 tensors are widened to float32; `--compute bfloat16` multiplies them in 16 bits"


@dataclass(frozen=True)
class TorchProgram(ModelFile):
    """This is a file that `torch.export.save` wrote."""

    key, suffix, needs = "torch", ".pt2", ("torch", "onnxscript")

    torch: Path
    shapes: Shapes = field(default_factory=dict)
    inputs: Path | None = None

    def check(self) -> None:
        """Check it without importing torch, which takes seconds."""
        _graphs(self.torch)
        self.require_packages()

    def read(self, stages: Stages) -> Reading:
        with stages("load"):
            self.check()
            warnings = (_IN_FLOAT32,) if _widen(program := _program(self.torch)) else ()
        with stages("convert"):
            model, shapes = _to_onnx(program), {}
            if not (self.shapes or self.inputs):
                examples = [tuple(leaf.shape) for leaf in _leaves(program)[0] if hasattr(leaf, "shape")]
                shapes = dict(zip((value.name for value in model.graph.input), examples, strict=True))
        return Reading(model, "PyTorch", functools.partial(_outputs, program), shapes, warnings=warnings)


def _program(file: Path) -> Any:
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


def _widen(program: Any) -> bool:
    """Turn a program's bfloat16 into float32, which holds it exactly, and return whether it had any."""
    import torch
    from torch.utils import _pytree

    found = False

    def widened(leaf: Any) -> Any:
        nonlocal found
        if leaf is not torch.bfloat16 and not (torch.is_tensor(leaf) and leaf.dtype == torch.bfloat16):
            return leaf
        found = True
        if isinstance(leaf, torch.nn.Parameter):
            return torch.nn.Parameter(leaf.detach().float(), leaf.requires_grad)
        return torch.float32 if leaf is torch.bfloat16 else leaf.float()

    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.nodes:
                node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), widened)
                if "val" in node.meta:
                    node.meta["val"] = _pytree.tree_map(widened, node.meta["val"])
            module.recompile()
    for tensors in (program.state_dict, program.constants):
        tensors.update({name: widened(tensor) for name, tensor in tensors.items()})
    if found and program.example_inputs is not None:
        program.example_inputs = _pytree.tree_map(widened, program.example_inputs)
    return found


def _to_onnx(program: Any) -> Any:
    import torch

    try:
        return torch.onnx.export(program, verbose=False).model_proto
    except torch.onnx.OnnxExporterError as error:
        raise Unsupported(
            f"PyTorch cannot convert it to ONNX: {sentence(error.__cause__ or error)}"
        ) from None


def _outputs(program: Any, arrays: Sequence[Any]) -> list[Any]:
    """Run the program. Arguments that are no tensors keep the values that it was exported with."""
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
